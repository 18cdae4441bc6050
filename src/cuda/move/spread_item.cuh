#pragma once

#include <cstdint>
#include <type_traits>

#include "core/move/jobs.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/scalars.cuh"

namespace tokenyard::detail::cuda {

/// This is one thread's share of kSpreadChoices choices of a token.
template <class T, bool kAligned, bool kDots>
struct SpreadItem {
  int32_t source;
  int32_t rows[kSpreadChoices];
  Sum<T> weights[kSpreadChoices] = {};
  Sum<T> dots[kSpreadChoices] = {};

  /// `from` is -1 if the token has nothing to write, and choice(b) is -1 where there is none.
  template <class Choice>
  __device__ SpreadItem(const SpreadJob& job, int32_t from, int32_t token, Choice choice)
      : source(from) {
    const auto exists = [&](int b) { return source >= 0 && choice(b) >= 0; };
#pragma unroll
    for (int b = 0; b < kSpreadChoices; ++b) rows[b] = exists(b) ? job.row(token, choice(b)) : -1;
    if (job.weights.data == nullptr) return;
    load_floats(job.weights, weights, exists,
                [&](int b) { return token * job.weights.stride + choice(b); });
  }

  /// This says whether a strip has any columns to move.
  [[nodiscard]] __device__ bool reaches(const SpreadJob& job, int64_t strip, int lanes) const {
    return source >= 0 && strip * lanes * kPerVector<T> < job.x.cols + Columns<T, kAligned>::kSlack;
  }

  /// This loads everything for kSpreadVectors strips before it uses any of it.
  __device__ void move(const SpreadJob& job, int64_t strip, int lane, int lanes) {
    Loaded vectors[kSpreadVectors];
    Loaded others[kSpreadVectors][kSpreadChoices];
#pragma unroll
    for (int v = 0; v < kSpreadVectors; ++v) {
      const Columns<T, kAligned> columns(strip + v, lane, lanes, job.x.cols);
      if (!columns.any() || !(kAligned || kDots)) continue;
      vectors[v] = columns.load(job.x, source);
#pragma unroll
      for (int b = 0; b < kSpreadChoices; ++b) {
        if (kDots && rows[b] >= 0) others[v][b] = columns.load(job.dot_with, rows[b]);
      }
    }
    const bool writes = !kDots || job.out.data != nullptr;
    for_rows([&](int v, int b) {
      const Columns<T, kAligned> columns(strip + v, lane, lanes, job.x.cols);
      if (!columns.any()) return;
      if constexpr (kDots) add_dot(b, columns, vectors[v].vector(), others[v][b].vector());
      if (kAligned && writes) write(job, b, columns, vectors[v].vector());
    });
    if (!kAligned && writes) write_unaligned(job, {strip, lane, lanes, job.x.cols});
  }

 private:
  static constexpr bool kIsFloat = !std::is_same_v<T, uint8_t>;

  /// This calls visit(v, b) for each strip v and each choice b that has a row.
  template <class Visit>
  __device__ void for_rows(Visit visit) const {
#pragma unroll
    for (int v = 0; v < kSpreadVectors; ++v) {
#pragma unroll
      for (int b = 0; b < kSpreadChoices; ++b) {
        if (rows[b] >= 0) visit(v, b);
      }
    }
  }

  /// Each row has its own alignment, so x is cut anew for each, mostly from L1.
  __device__ void write_unaligned(const SpreadJob& job, const Columns<T, kAligned>& first) const {
    const auto fitted = [&](int v, int b) {
      return first.later(v).fitted_to(row_of<T>(job.out, rows[b]));
    };
    Loaded vectors[kSpreadVectors][kSpreadChoices];
    for_rows([&](int v, int b) {
      if (fitted(v, b).any()) vectors[v][b] = fitted(v, b).load(job.x, source);
    });
    for_rows([&](int v, int b) {
      if (fitted(v, b).any()) write(job, b, fitted(v, b), vectors[v][b].vector());
    });
  }

  __device__ void write(const SpreadJob& job, int b, const Columns<T, kAligned>& columns,
                        uint4 vector) const {
    if constexpr (kIsFloat) {
      if (job.weights.data != nullptr) {
        Wide<T> wide(vector);
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i) wide.values[i] *= weights[b];
        vector = wide.rounded();
      }
    }
    columns.store(row_of<T>(job.out, rows[b]), vector);
  }

  __device__ void add_dot(int b, const Columns<T, kAligned>& columns, uint4 left, uint4 right) {
    const Wide<T> a(left);
    const Wide<T> c(right);
    Sum<T> sum = 0;
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) {
      if (columns.has(i)) sum += a.values[i] * c.values[i];
    }
    dots[b] += sum;
  }
};

}  // namespace tokenyard::detail::cuda
