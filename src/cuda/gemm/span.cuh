// A Span is a thread's eight adjacent columns, at any alignment.
#pragma once

#include <cstdint>

#include "core/gemm/job.h"
#include "cuda/common/columns.cuh"

namespace tokenyard::detail::cuda {

constexpr int kSpan = 8;

/// With kIsKnownWhole, the caller has made sure of it.
template <bool kIsKnownWhole, class T>
__device__ bool is_whole_span(const T* at, int64_t count) {
  return kIsKnownWhole || (count >= kSpan && reinterpret_cast<uintptr_t>(at) % kVectorBytes == 0);
}

/// This is a Span on its way from memory. Only widening it waits for the load.
template <class T>
struct StoredSpan {
  static constexpr int kVectors = kSpan / kPerVector<T>;
  uint4 vectors[kVectors];

  /// The first `count` columns from `at`, and zeros after them. `count` may be any number.
  /// The columns lie `stride` elements apart.
  template <bool kIsKnownWhole = false>
  __device__ static StoredSpan load(const T* at, int64_t count, int64_t stride = 1) {
    StoredSpan span;
    if (stride == 1 && is_whole_span<kIsKnownWhole>(at, count)) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) span.vectors[v] = reinterpret_cast<const uint4*>(at)[v];
    } else {
      T values[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) values[i] = i < count ? at[i * stride] : T{};
      memcpy(span.vectors, values, sizeof(values));
    }
    return span;
  }
};

template <class T>
struct Span {
  Sum<T> values[kSpan] = {};

  __device__ static Span of(const StoredSpan<T>& stored) {
    Span span;
#pragma unroll
    for (int v = 0; v < stored.kVectors; ++v) {
      const Wide<T> wide(stored.vectors[v]);
#pragma unroll
      for (int i = 0; i < kPerVector<T>; ++i) span.values[v * kPerVector<T> + i] = wide.values[i];
    }
    return span;
  }

  __device__ static Span load(const T* at, int64_t count) {
    return of(StoredSpan<T>::load(at, count));
  }

  template <bool kIsKnownWhole = false>
  __device__ void store(T* at, int64_t count) const {
    if (is_whole_span<kIsKnownWhole>(at, count)) {
#pragma unroll
      for (int first = 0; first < kSpan; first += kPerVector<T>) {
        Wide<T> wide;
#pragma unroll
        for (int i = 0; i < kPerVector<T>; ++i) wide.values[i] = values[first + i];
        *reinterpret_cast<uint4*>(at + first) = wide.rounded();
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        if (i < count) at[i] = narrow<T>(values[i]);
      }
    }
  }

  __device__ void add(const Span& other, Sum<T> weight = 1) {
#pragma unroll
    for (int i = 0; i < kSpan; ++i) values[i] += weight * other.values[i];
  }

  __device__ void scale(Sum<T> weight) {
#pragma unroll
    for (Sum<T>& value : values) value *= weight;
  }
};

/// This is the pre-activation behind one Span of the activation, as GatedTile lays it out.
template <class T>
struct PreSpans {
  Span<T> runs[2];

  template <bool kIsKnownWhole = false>
  __device__ void store(T* row, const GatedTile& columns) const {
    runs[0].template store<kIsKnownWhole>(row + columns.output(0), columns.run_length(0));
    runs[1].template store<kIsKnownWhole>(row + columns.output(kSpan), columns.run_length(1));
  }

  template <class Formulas>
  [[nodiscard]] __device__ Span<T> activated(const Formulas& formulas,
                                             Activation::Layout layout) const {
    const PreSpans in = sorted(layout);
    Span<T> out;
    formulas.visit_kind([&](auto kind) {
#pragma unroll
      for (int i = 0; i < kSpan; ++i)
        out.values[i] = formulas.forward(kind, in.runs[0].values[i], in.runs[1].values[i]);
    });
    return out;
  }

  /// This becomes its own gradient, and turns `grad` into the weighted activation. It returns the
  /// first `count` columns' share of the weight's gradient.
  template <class Formulas>
  __device__ Sum<T> differentiate(const Formulas& formulas, Activation::Layout layout,
                                  Span<T>& grad, Sum<T> weight, int64_t count) {
    PreSpans own = sorted(layout);
    Sum<T> dot = 0;
    formulas.visit_kind([&](auto kind) {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        Sum<T>& gate = own.runs[0].values[i];
        Sum<T>& up = own.runs[1].values[i];
        const auto gradients = formulas.backward(kind, gate, up, grad.values[i], weight);
        gate = gradients.gate;
        up = gradients.up;
        grad.values[i] = gradients.weighted;
        dot += i < count ? gradients.weight : 0;
      }
    });
    *this = own;
    if (layout != Activation::Layout::kInterleaved) return dot;
#pragma unroll
    for (int i = 0; i < 2 * kSpan; ++i)
      runs[i / kSpan].values[i % kSpan] = own.runs[i % 2].values[i / 2];
    return dot;
  }

 private:
  /// With the gates in the first run, and the ups in the second.
  [[nodiscard]] __device__ PreSpans sorted(Activation::Layout layout) const {
    PreSpans result = *this;
    if (layout != Activation::Layout::kInterleaved) return result;
#pragma unroll
    for (int i = 0; i < 2 * kSpan; ++i)
      result.runs[i % 2].values[i / 2] = runs[i / kSpan].values[i % kSpan];
    return result;
  }
};

template <class T>
struct StoredPre {
  StoredSpan<T> runs[2];

  template <bool kIsKnownWhole = false>
  __device__ static StoredPre load(const T* row, const GatedTile& columns) {
    return {{StoredSpan<T>::template load<kIsKnownWhole>(row + columns.output(0),
                                                         columns.run_length(0)),
             StoredSpan<T>::template load<kIsKnownWhole>(row + columns.output(kSpan),
                                                         columns.run_length(1))}};
  }

  [[nodiscard]] __device__ PreSpans<T> widened() const {
    return {{Span<T>::of(runs[0]), Span<T>::of(runs[1])}};
  }
};

}  // namespace tokenyard::detail::cuda
