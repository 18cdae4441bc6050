#pragma once

#include <cstdint>

#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// This makes prefix sums across a block, for up to 32 interleaved columns at once.
template <int kThreads>
struct BlockScan {
  static constexpr int kWarps = kThreads / kWarp;

  struct Storage {
    uint32_t warp_totals[kWarps][kWarp];
  };

  struct Sums {
    uint32_t before;  // This is the sum over the column's earlier threads.
    uint32_t total;   // This is the sum over all of them.
  };

  /// Thread i belongs to column i % 2^lane_bits. The whole block must call this, and pass a barrier
  /// before it uses `storage` again.
  __device__ static Sums run(Storage& storage, uint32_t value, int lane_bits) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    const int warp = static_cast<int>(threadIdx.x / kWarp);
    const int lanes = 1 << lane_bits;
    uint32_t running = value;
    for (int distance = lanes; distance < kWarp; distance *= 2) {
      const uint32_t earlier = shuffle_up(running, distance);
      if (lane >= distance) running += earlier;
    }
    if (lane >= kWarp - lanes) storage.warp_totals[warp][lane & (lanes - 1)] = running;
    __syncthreads();
    Sums sums{running - value, 0};
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const uint32_t total = storage.warp_totals[other][lane & (lanes - 1)];
      sums.total += total;
      if (other < warp) sums.before += total;
    }
    return sums;
  }
};

}  // namespace tokenyard::detail::cuda
