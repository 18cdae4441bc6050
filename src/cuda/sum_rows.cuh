#pragma once

#include <cstdint>

#include "core/jobs.h"
#include "cuda/columns.cuh"
#include "cuda/scalars.cuh"

namespace tokenyard::detail::cuda {

/// One row of a token's sum.
struct Term {
  int32_t row;     // -1 for none
  int64_t weight;  // offset into the weights
};

template <class T, bool kAligned>
__device__ __forceinline__ void finish_sum(const ReduceJob& job,
                                           const Columns<T, kAligned>& columns, int32_t token,
                                           Wide<T> sum) {
  const ConstMatrix& add = job.add;
  if (add.data != nullptr) {
    Wide<T> addend;
    if (add.dtype == job.rows.dtype && (!kAligned || is_vectorised(add))) {
      addend = Wide<T>(columns.load(row_of<T>(add, token)));
    } else {
      load_floats(
          add, addend.values, [&](int i) { return columns.has(i); },
          [&](int i) { return token * add.stride + columns.index(i); });
    }
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) sum.values[i] += addend.values[i];
  }
  columns.store(row_of<T>(job.out, token), sum.rounded());
}

/// The body of every reduce kernel: one thread sums its columns of a token's rows, in the order in
/// which `terms` yields them, so the result does not depend on the launch shape or the batch.
/// `terms` has done() and next(); next() past the end yields no row. Needs first.any().
template <class Shape, class T, bool kAligned, class Terms>
__device__ __forceinline__ void sum_rows(const ReduceJob& job, const Columns<T, kAligned>& first,
                                         int32_t token, Terms terms) {
  constexpr int kRows = Shape::kRows;
  constexpr int kVectors = Shape::kVectors;
  const auto has = [&](int v) { return v == 0 || first.later(v).any(); };
  Wide<T> sums[kVectors];
  while (!terms.done()) {
    Term batch[kRows];
    uint4 vectors[kRows][kVectors];
    Sum<T> weights[kRows];
#pragma unroll
    for (int b = 0; b < kRows; ++b) batch[b] = terms.next();
#pragma unroll
    for (int b = 0; b < kRows; ++b) {
      weights[b] = 1;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        vectors[b][v] = batch[b].row >= 0 && has(v)
                            ? first.later(v).load(row_of<T>(job.rows, batch[b].row))
                            : uint4{};
      }
    }
    if (job.weights.data != nullptr) {
      load_floats(
          job.weights, weights, [&](int b) { return batch[b].row >= 0; },
          [&](int b) { return batch[b].weight; });
    }
#pragma unroll
    for (int b = 0; b < kRows; ++b) {
      if (batch[b].row < 0) continue;
#pragma unroll
      for (int v = 0; v < kVectors; ++v) sums[v].add_scaled(weights[b], vectors[b][v]);
    }
  }
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (has(v)) finish_sum(job, first.later(v), token, sums[v]);
  }
}

}  // namespace tokenyard::detail::cuda
