// The row kernels cut rows among their threads this way.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/common.h"
#include "cuda/move/tuning.h"

namespace tokenyard::detail::cuda {

/// This maps a grid onto work items. Subgroups of 2^lane_bits adjacent threads each take a chunk of
/// an item, and an item's `chunks` subgroups are adjacent too.
struct ThreadPartition {
  int lane_bits;
  uint32_t chunks;

  /// This is for items that have work for `threads` threads each. Subgroups are narrowed until at
  /// most `idle_percent` more are idle, but not below a warp if the item has work for one.
  static ThreadPartition of(int64_t threads, int idle_percent = kIdlePercent) {
    auto lanes = std::bit_ceil(static_cast<uint32_t>(lesser<int64_t>(threads, kRowThreads)));
    const uint32_t least = std::clamp<uint32_t>(lanes / 2, kLeastLanes, kWarp);
    while (lanes > least && (round_up(threads, lanes) - threads) * 100 > threads * idle_percent)
      lanes /= 2;
    const int64_t chunks = std::clamp<int64_t>(ceil_div(threads, lanes), 1, INT32_MAX);
    return {std::countr_zero(lanes), static_cast<uint32_t>(chunks)};
  }

  [[nodiscard]] int64_t blocks(int64_t items) const {
    return ceil_div(items * chunks, kRowThreads >> lane_bits);
  }

  [[nodiscard]] __device__ int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] __device__ int lane() const {
    return static_cast<int>(threadIdx.x) & (lanes() - 1);
  }
  [[nodiscard]] __device__ uint32_t subgroup(uint32_t block) const {
    return block * (kRowThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  }
  [[nodiscard]] __device__ uint32_t chunk(uint32_t block) const { return subgroup(block) % chunks; }
  [[nodiscard]] __device__ uint32_t item(uint32_t block) const { return subgroup(block) / chunks; }
};

}  // namespace tokenyard::detail::cuda
