#pragma once

#include <cstdint>

#include "core/move/jobs.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/scalars.cuh"

namespace tokenyard::detail::cuda {

/// This is one row of a token's sum.
struct Term {
  int32_t row;     // It is -1 for none.
  int64_t weight;  // This is an offset into the weights.
};

template <class T, bool kAligned>
__device__ __forceinline__ void finish_sum(const ReduceJob& job,
                                           const Columns<T, kAligned>& columns, int32_t token,
                                           Wide<T> sum) {
  const ConstMatrix& add = job.add;
  if (add.data != nullptr) {
    Wide<T> addend;
    if (add.dtype == job.rows.dtype && (!kAligned || is_vectorised(add))) {
      addend = Wide<T>(columns.load(add, token).vector());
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

/// These are one thread's columns of the next few rows of a sum. All their loads are in flight
/// together.
template <class Shape, class T, bool kAligned>
class RowBatch {
 public:
  using Sums = Wide<T>[Shape::kVectors];

  /// `terms` has done() and next(); next() past the end yields no row. Needs first.any().
  template <class Terms>
  __device__ void load(const ReduceJob& job, const Columns<T, kAligned>& first, Terms& terms) {
#pragma unroll
    for (Term& term : terms_) term = terms.next();
#pragma unroll
    for (int b = 0; b < Shape::kRows; ++b) {
      weights_[b] = 1;
#pragma unroll
      for (int v = 0; v < Shape::kVectors; ++v) {
        const bool is_live = terms_[b].row >= 0 && (v == 0 || first.later(v).any());
        vectors_[b][v] = is_live ? first.later(v).load(job.rows, terms_[b].row) : Loaded();
      }
    }
    if (job.weights.data == nullptr) return;
    load_floats(
        job.weights, weights_, [&](int b) { return terms_[b].row >= 0; },
        [&](int b) { return terms_[b].weight; });
  }

  __device__ void add_to(Sums& sums) const {
#pragma unroll
    for (int b = 0; b < Shape::kRows; ++b) {
      if (terms_[b].row < 0) continue;
#pragma unroll
      for (int v = 0; v < Shape::kVectors; ++v)
        sums[v].add_scaled(weights_[b], vectors_[b][v].vector());
    }
  }

 private:
  Term terms_[Shape::kRows];
  Loaded vectors_[Shape::kRows][Shape::kVectors];
  Sum<T> weights_[Shape::kRows];
};

/// This is the body of every reduce kernel: one thread sums its columns of a token's rows, in the
/// order in which `terms` yields them, so the result does not depend on the launch shape or the
/// batch.
template <class Shape, class T, bool kAligned, class Terms>
__device__ __forceinline__ void sum_rows(const ReduceJob& job, const Columns<T, kAligned>& first,
                                         int32_t token, Terms terms) {
  Wide<T> sums[Shape::kVectors];
  while (!terms.done()) {
    RowBatch<Shape, T, kAligned> batch;
    batch.load(job, first, terms);
    batch.add_to(sums);
  }
#pragma unroll
  for (int v = 0; v < Shape::kVectors; ++v) {
    if (v == 0 || first.later(v).any()) finish_sum(job, first.later(v), token, sums[v]);
  }
}

}  // namespace tokenyard::detail::cuda
