#pragma once

#include <cstdint>

#include "cuda/sort.h"
#include "cuda/tile.cuh"

namespace tokenyard::detail::cuda {

/// The last step of a counting sort starts here: it tells a thread the bin of each of its
/// positions, and its rank in that bin over the whole sequence.
struct CountedTile {
  int32_t bins[kTileRounds];
  int32_t ranks[kTileRounds];

  /// Also copies each bin's total to the shared array `totals`. The whole block must call this.
  __device__ CountedTile(const Tile& tile, const DigitCount::Result& counted, int32_t* totals) {
    __shared__ int32_t earlier[kMaxBins];
    constexpr int kBinsPerThread = ceil_div(kMaxBins, kTileThreads);
    const auto bin_of = [](int i) { return i * kTileThreads + static_cast<int>(threadIdx.x); };
    const int64_t last_row = int64_t{counted.tiles - 1} * counted.bins;
    const int64_t previous_row = (int64_t{blockIdx.x} - 1) * counted.bins;
    int32_t packed[kTileRounds];
    int32_t last[kBinsPerThread];
    int32_t previous[kBinsPerThread];
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r)
      packed[r] = tile.has(r) ? counted.ranks[tile.position(r)] : 0;
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      const bool has = bin_of(i) < counted.bins;
      last[i] = has ? counted.running[last_row + bin_of(i)] : 0;
      previous[i] = has && blockIdx.x > 0 ? counted.running[previous_row + bin_of(i)] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (bin_of(i) >= counted.bins) continue;
      totals[bin_of(i)] = last[i];
      earlier[bin_of(i)] = previous[i];
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      bins[r] = packed[r] >> 16;
      ranks[r] = earlier[bins[r]] + (packed[r] & 0xffff);
    }
  }
};

}  // namespace tokenyard::detail::cuda
