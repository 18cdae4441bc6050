#pragma once

#include <cstdint>

#include "cuda/sort/id_tile.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail::cuda {

/// This adds up all rows of the counts into `totals`, and those above this block's into `earlier`.
/// A thread takes four adjacent bins of every few rows.
__device__ inline void sum_counts(const DigitCount::Result& counted, int32_t* totals,
                                  int32_t* earlier) {
  constexpr int kBatch = 8;
  const int vectors = counted.stride / 4;
  const int lanes = lesser(vectors, kTileThreads);
  const int groups = kTileThreads / lanes;
  const int group = static_cast<int>(threadIdx.x) / lanes;
  const auto* table = reinterpret_cast<const uint4*>(counted.counts);
  for (int vector = static_cast<int>(threadIdx.x) % lanes; group < groups && vector < vectors;
       vector += lanes) {
    uint32_t all[4] = {};
    uint32_t above[4] = {};
    for (int first = group; first < counted.tiles; first += kBatch * groups) {
      uint4 rows[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int tile = first + b * groups;
        rows[b] = tile < counted.tiles ? table[tile * vectors + vector] : uint4{};
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const uint32_t row[] = {rows[b].x, rows[b].y, rows[b].z, rows[b].w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          all[i] += row[i];
          if (first + b * groups < static_cast<int>(blockIdx.x)) above[i] += row[i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (vector * 4 + i >= counted.bins) break;
      atomicAdd(&totals[vector * 4 + i], static_cast<int32_t>(all[i]));
      atomicAdd(&earlier[vector * 4 + i], static_cast<int32_t>(above[i]));
    }
  }
}

/// The last step of a counting sort starts here: it tells a thread the bin of each of its
/// positions, and its rank in that bin over the whole sequence.
struct CountedTile {
  int32_t bins[kTileRounds];
  int32_t ranks[kTileRounds];

  /// This also copies each bin's total to the shared array `totals`. The whole block must call
  /// this.
  __device__ CountedTile(const IdTile& tile, const DigitCount::Result& counted, int32_t* totals) {
    __shared__ int32_t earlier[kMaxBins];
    int32_t packed[kTileRounds];
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r)
      packed[r] = tile.has(r) ? counted.ranks[tile.position(r)] : 0;
    const auto running = [&](int64_t row, int bin) {
      return counted.is_running && row >= 0 && bin < counted.bins
                 ? counted.counts[row * counted.stride + bin]
                 : 0;
    };
    constexpr int kBinsPerThread = ceil_div(kMaxBins, kTileThreads);
    const auto bin_of = [](int i) { return i * kTileThreads + static_cast<int>(threadIdx.x); };
    int32_t last[kBinsPerThread];
    int32_t previous[kBinsPerThread];
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      last[i] = running(counted.tiles - 1, bin_of(i));
      previous[i] = running(int64_t{blockIdx.x} - 1, bin_of(i));
    }
#pragma unroll
    for (int i = 0; i < kBinsPerThread; ++i) {
      if (bin_of(i) >= counted.bins) continue;
      totals[bin_of(i)] = last[i];
      earlier[bin_of(i)] = previous[i];
    }
    __syncthreads();
    if (!counted.is_running) sum_counts(counted, totals, earlier);
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      bins[r] = packed[r] >> 16;
      ranks[r] = earlier[bins[r]] + (packed[r] & 0xffff);
    }
  }
};

}  // namespace tokenyard::detail::cuda
