// This file decides how each call gets its experts, and which layer to copy meanwhile.
#include "core/cache/cache.h"

#include <atomic>

#include "tokenyard/cache.h"

namespace tokenyard {
namespace detail {
namespace {

constexpr Check kCheck("ExpertCache");
/// With this many slots an expert, a call leaves out too few experts to be worth finding them.
constexpr int64_t kSlotsForSweep = 8;
/// Counts halve in so many calls of every layer. That served most of a real model's choices.
constexpr int64_t kHalfLife = 32;

}  // namespace

Cache::Cache(const Device& device, std::span<std::byte> memory)
    : device_kind_(device.index()), memory_(memory) {
  kCheck.buffer("memory", memory, memory.size());
  link_ = std::visit([](const auto& on) { return backend::open_link(on); }, device);
}

void Cache::pin(std::span<const std::byte> host) {
  const Lease lease(mutex_);
  link_->pin(host);
}

int64_t Cache::fetched_bytes() {
  const Lease lease(mutex_);
  return copied_bytes_ + (has_run_ ? link_->read(&tables_.state->fetched_bytes) : 0);
}

bool Cache::enter(const Device& device) {
  if (device.index() != device_kind_) kCheck.fail("the call is on another device than the cache");
  return link_->enter(device);
}

void Cache::unlock_bank(const Device& device) {
  if (locked_ != kNoBank) link_->await_copies(device);
  locked_ = kNoBank;
}

int32_t Cache::predict(int32_t layer, bool is_backward) {
  // Checkpointing repeats each layer's forward pass just before its backward pass.
  descends_ = is_backward || layer == last_swept_ - 1 || (layer == last_swept_ && descends_);
  last_swept_ = layer;
  const int32_t next = descends_ && layer > 0 ? layer - 1 : layer + 1;
  return next < std::ssize(layers_) ? next : -1;
}

void Cache::copy_ahead(const Device& device, const CachedLayer& layer, int32_t bank) {
  link_->start_copies(device);
  const auto is_kept = [&](int32_t expert) {
    return std::atomic_ref(layer.hints[expert]).load(std::memory_order_relaxed) != 0;
  };
  for (int32_t first = 0, end = 0; first < layer.num_experts; first = end) {
    end = first + 1;
    if (is_kept(first)) continue;
    while (end < layer.num_experts && !is_kept(end)) ++end;
    const int32_t count = end - first;
    const int32_t entry = tables_.start_of(bank) + first;
    const FetchJob& job = layer.fetch;
    for (const Part& part : layer.parts) {
      link_->copy(
          {job.in_entry(entry, part), DType::kByte, count, part.bytes, job.entry_bytes},
          {part.source + first * part.stride, DType::kByte, count, part.bytes, part.stride});
    }
    const int64_t tag_bytes = count * int64_t{sizeof(int32_t)};
    link_->copy({tables_.tags + entry, DType::kByte, 1, tag_bytes},
                {layer.tags, DType::kByte, 1, tag_bytes});
    copied_bytes_ += count * layer.expert_bytes;
  }
}

Lease Cache::fetch(const Device& device, const CachedLayer& layer, const Demand& demand) {
  Lease lease(mutex_);
  const bool is_eager = enter(device);
  has_run_ = true, was_captured_ |= !is_eager;
  PlaceJob job{.kind = PlaceJob::Kind::kChosen,
               .tables = tables_,
               .layer = layer.number,
               .first = layer.first,
               .num_experts = layer.num_experts,
               .expert_bytes = layer.expert_bytes,
               .hints = layer.mapped_hints,
               .sets_lock = is_eager,
               .ids = demand.ids,
               .offsets = demand.offsets};
  int32_t ahead = -1;
  if (demand.num_slots < kSlotsForSweep * layer.num_experts) {
    job.clock_step = ceil_div(kHeatOfDoubling, kHalfLife * std::ssize(layers_));
    if (is_eager) unlock_bank(device), banked_ = {-1, -1};
  } else {
    // Every layer keeps the same share, so that the link is evenly busy.
    const auto share = [&](int64_t experts) {
      return tables_.kept * experts / tables_.num_experts;
    };
    job.kind = PlaceJob::Kind::kSweep;
    job.quota = static_cast<int32_t>(share(layer.first + layer.num_experts) - share(layer.first));
    if (is_eager && tables_.size - tables_.kept == 2 * tables_.layer_size) {
      job.bank = banked_[1] == layer.number ? 1 : 0;
      const int32_t other = 1 - job.bank;
      const int32_t next = predict(layer.number, demand.is_backward);
      if (locked_ != other || banked_.at(other) != next) unlock_bank(device);
      if (next >= 0 && banked_.at(other) != next) ahead = banked_.at(other) = next, locked_ = other;
      banked_.at(job.bank) = layer.number;
      job.lock = locked_;
    }
  }
  std::visit([&](const auto& on) { backend::place(on, job), backend::fetch(on, layer.fetch); },
             device);
  if (ahead >= 0) copy_ahead(device, layers_[ahead], locked_);
  return lease;
}

}  // namespace detail

ExpertCache::ExpertCache(const Device& device, std::span<std::byte> memory)
    : cache_(std::make_unique<detail::Cache>(device, memory)) {}

ExpertCache::~ExpertCache() = default;

void ExpertCache::pin(std::span<const std::byte> host) { cache_->pin(host); }

int64_t ExpertCache::fetched_bytes() const { return cache_->fetched_bytes(); }

}  // namespace tokenyard
