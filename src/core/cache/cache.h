// A Cache is the host's side of an ExpertCache. It lays out the memory, and copies layers ahead.
#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <vector>

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard::detail {

class Cache;
struct CachedLayer;

struct CachedWeight {
  Cache* cache;
  CachedLayer* layer;
  Linear on_host;
  /// Kernels take this. It changes when a layer is added.
  Linear in_cache;
};

struct CachedLayer {
  int32_t number = 0;
  int32_t first = 0;
  int32_t num_experts = 0;
  std::array<CachedWeight, 2> weights = {};
  /// These have the host's own addresses, and `fetch` has those at which the device reads them.
  std::vector<Part> parts;
  FetchJob fetch;
  int64_t expert_bytes = 0;
  /// These pinned pages hold a tag and a hint for each expert.
  std::vector<std::byte> notes;
  int32_t* tags = nullptr;
  uint8_t* hints = nullptr;
  uint8_t* mapped_hints = nullptr;
};

/// These are the experts that one call wants: those of `ids`, or else of a plan's `offsets`.
struct Demand {
  int64_t num_slots;
  ConstMatrix ids = {};
  const int32_t* offsets = nullptr;
  bool is_backward = false;
};

/// The plan must have been checked.
inline Demand demand_of(const Plan& plan, bool is_backward = false) {
  return {std::ssize(plan.sources), {}, plan.offsets.data(), is_backward};
}

/// While a call holds this, no other can evict its experts.
using Lease = std::unique_lock<std::mutex>;

class Cache {
 public:
  Cache(const Device& device, std::span<std::byte> memory);

  void pin(std::span<const std::byte> host);
  const CachedLayer& add(const Device& device, const Linear& up, const Linear& down,
                         int32_t num_experts);
  /// Work that the caller then queues on the device finds the demanded experts in the cache.
  [[nodiscard]] Lease fetch(const Device& device, const CachedLayer& layer, const Demand& demand);
  [[nodiscard]] int64_t fetched_bytes();

 private:
  /// This says whether the call runs now, and is not being captured.
  bool enter(const Device& device);
  void lay_out(const Device& device);
  void unlock_bank(const Device& device);
  /// This gives the layer that will sweep after this one, or -1.
  int32_t predict(int32_t layer, bool is_backward);
  void copy_ahead(const Device& device, const CachedLayer& layer, int32_t bank);

  std::mutex mutex_;
  size_t device_kind_;
  std::span<std::byte> memory_;
  std::deque<CachedLayer> layers_;
  CacheTables tables_;
  /// This leaves out what the device has fetched itself since it was last cleared.
  int64_t copied_bytes_ = 0;
  bool has_run_ = false;
  bool was_captured_ = false;
  /// These are the layers that the banks probably hold. Only the device knows for sure.
  std::array<int32_t, 2> banked_ = {-1, -1};
  int32_t locked_ = kNoBank;
  int32_t last_swept_ = -1;
  bool descends_ = false;
  /// It comes last, so that it waits for the device and unpins before anything is freed.
  std::unique_ptr<Link> link_;
};

}  // namespace tokenyard::detail
