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
__device__ __forceinline__ Wide<T> load_addend(const ConstMatrix& add, DType row_dtype,
                                               const Columns<T, kAligned>& columns, int32_t token) {
  if (add.dtype == row_dtype && (!kAligned || is_vectorised(add))) {
    return Wide<T>(columns.load(row_of<T>(add, token)));
  }
  Wide<T> addend;
  load_floats(
      add, addend.values, [&](int i) { return columns.has(i); },
      [&](int i) { return token * add.stride + columns.index(i); });
  return addend;
}

/// The body of every reduce kernel: one thread sums its columns of a token's rows, in the order in
/// which `terms` yields them, so the result does not depend on the launch shape or the batch.
/// `terms` has done() and next(); next() past the end yields no row.
template <int kBatch, class T, bool kAligned, class Terms>
__device__ __forceinline__ void sum_rows(const ReduceJob& job, const Columns<T, kAligned>& columns,
                                         int32_t token, Terms terms) {
  Wide<T> sum;
  while (!terms.done()) {
    Term batch[kBatch];
    uint4 vectors[kBatch];
    Sum<T> weights[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) batch[b] = terms.next();
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      vectors[b] = batch[b].row >= 0 ? columns.load(row_of<T>(job.rows, batch[b].row)) : uint4{};
      weights[b] = 1;
    }
    if (job.weights.data != nullptr) {
      load_floats(
          job.weights, weights, [&](int b) { return batch[b].row >= 0; },
          [&](int b) { return batch[b].weight; });
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (batch[b].row < 0) continue;
      const Wide<T> row(vectors[b]);
#pragma unroll
      for (int i = 0; i < kPerVector<T>; ++i) {
        sum.values[i] = add_product(sum.values[i], weights[b], row.values[i]);
      }
    }
  }
  if (job.add.data != nullptr) {
    const Wide<T> addend = load_addend(job.add, job.rows.dtype, columns, token);
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) sum.values[i] += addend.values[i];
  }
  columns.store(row_of<T>(job.out, token), sum.rounded());
}

}  // namespace tokenyard::detail::cuda
