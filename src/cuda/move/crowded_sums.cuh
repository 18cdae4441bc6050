// These make sums of many rows in the one-launch scatter_combine, whose rows come from an IndexSet.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cuda/common/scalars.cuh"
#include "cuda/move/index_set.cuh"

namespace tokenyard::detail::cuda {

/// A lane has so many columns. With a word of each row, it has the registers to load many at a
/// time.
template <class T, bool kAligned>
constexpr int kCellColumns = kAligned && sizeof(T) == 2 ? 2 : 1;

/// A warp sums 32 cells of a token. Each lane finds one row of a batch, and prefetches the next.
template <class T, bool kAligned>
__device__ void sum_many_rows(const ReduceJob& job, const IndexSet& set, int32_t token,
                              int64_t first_col) {
  constexpr int kColumns = kCellColumns<T, kAligned>;
  constexpr int kBatch = sizeof(T) <= 4 ? kWarp : kWarp / 2;
  using Cell =
      std::conditional_t<sizeof(T) == 2, std::conditional_t<kColumns == 2, uint32_t, uint16_t>, T>;
  const SetRanks ranks(set, static_cast<int>(job.rows.rows));
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int64_t col = first_col + lane * kColumns;
  const T* column = row_of<T>(job.rows, 0) + lesser(col, job.out.cols - kColumns);
  const int64_t stride = job.rows.stride;
  Sum<T> sums[kColumns] = {};
  int32_t later = ranks.at(lane);
#pragma unroll 1
  for (int left = ranks.count(); left > 0; left -= kBatch) {
    const int32_t own = greater(later, 0);  // Past the end, row 0 is loaded and not added.
    Cell cells[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      cells[i] = *reinterpret_cast<const Cell*>(column + shuffle(own, i) * stride);
    const auto weight =
        static_cast<Sum<T>>(job.weights.data != nullptr ? float_at(job.weights, own, 0) : 1);
    later = ranks.at(ranks.count() - left + kBatch + lane);
    if (later >= 0) prefetch_to_l2(row_of<T>(job.rows, later) + first_col);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Sum<T> factor = shuffle(weight, i);
      T values[kColumns];
      memcpy(values, &cells[i], sizeof(values));
#pragma unroll
      for (int c = 0; c < kColumns; ++c)
        sums[c] = i < left ? add_product(sums[c], factor, widen(values[c])) : sums[c];
    }
  }
  for (int c = 0; c < kColumns && col < job.out.cols; ++c)
    row_of<T>(job.out, token)[col + c] = narrow<T>(sums[c]);
}

/// All warps of the blocks that share these tokens' columns share out those of the `crowded` ones.
template <class T, bool kAligned>
__device__ void sum_crowded(const ReduceJob& job, const IndexSet* sets, uint32_t crowded,
                            uint32_t chunks) {
  constexpr int kSliceColumns = kWarp * kCellColumns<T, kAligned>;
  const int64_t slices = ceil_div(job.out.cols, kSliceColumns);
  int64_t slice = threadIdx.x / kWarp * chunks + blockIdx.x % chunks;
  for (; crowded != 0; crowded &= crowded - 1, slice -= slices) {
    const int local = __ffs(static_cast<int>(crowded)) - 1;
    const auto token = static_cast<int32_t>(blockIdx.x / chunks * kScanTokens + local);
    for (; slice < slices; slice += int64_t{kScanTokens} * chunks)
      sum_many_rows<T, kAligned>(job, sets[local], token, slice * kSliceColumns);
  }
}

}  // namespace tokenyard::detail::cuda
