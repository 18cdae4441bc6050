// An ExpertCache runs frozen experts that lie in host memory, with the bits of resident ones.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "tokenyard/device.h"
#include "tokenyard/experts.h"

namespace tokenyard {
namespace detail {
class Cache;
}

/// The layers of one cache share its memory. Each call fetches the experts that it lacks, and never
/// waits for the device. Calls from several threads or streams run one after another, so a stream
/// must still exist at the next call.
class ExpertCache {
 public:
  /// `memory` is on the device and 16-byte aligned. It must hold one layer, and two to copy one
  /// while the other runs. The caller keeps it, and the weights, until the cache is destroyed.
  ExpertCache(const Device& device, std::span<std::byte> memory);
  /// This waits for the device.
  ~ExpertCache();
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;

  /// This pins host memory for as long as the cache lives. It must not be a mapping of a file.
  void pin(std::span<const std::byte> host);

  /// This adds a layer whose weights lie in pinned memory and never change. Its biases and adapters
  /// stay on the device. The result stands wherever `experts` does. Add the layers in the order in
  /// which they run, and before any call: this empties the cache.
  Experts offload(const Device& device, const Experts& experts);

  /// This counts the bytes that have come from the host so far. It waits for the device.
  [[nodiscard]] int64_t fetched_bytes() const;

 private:
  std::unique_ptr<detail::Cache> cache_;
};

}  // namespace tokenyard
