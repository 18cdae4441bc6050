// These handle single values of a dtype known only at run time. Loads come in batches, with the
// branch on the dtype outside, so that all of a batch are in flight together.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/common.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// values[i] gets the element at offset(i) where wanted(i), and else 0.
template <class S, int kCount, class Wanted, class Offset>
__device__ __forceinline__ void load_floats(const ConstMatrix& matrix, S (&values)[kCount],
                                            Wanted wanted, Offset offset) {
  visit_float(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    const auto* data = static_cast<const T*>(matrix.data);
    T loaded[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i] = wanted(i) ? data[offset(i)] : T{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = static_cast<S>(widen(loaded[i]));
  });
}

/// values[i] gets the element at offset(i) where wanted(i), and else -1.
template <int kCount, class Wanted, class Offset>
__device__ __forceinline__ void load_integers(const ConstMatrix& matrix, int64_t (&values)[kCount],
                                              Wanted wanted, Offset offset) {
  const auto load = [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = wanted(i) ? data[offset(i)] : -1;
  };
  if (matrix.dtype == DType::kInt64) {
    load(static_cast<const int64_t*>(matrix.data));
  } else {
    load(static_cast<const int32_t*>(matrix.data));
  }
}

__device__ __forceinline__ double float_at(const ConstMatrix& matrix, int64_t row, int64_t col) {
  double value[1];
  load_floats(
      matrix, value, [](int) { return true; }, [&](int) { return row * matrix.stride + col; });
  return value[0];
}

/// This float is converted, and so waited for, only when its value is needed.
struct PendingFloat {
  uint32_t words[2] = {};

  __device__ __forceinline__ void load(const ConstMatrix& matrix, int64_t row, int64_t col) {
    const void* address = address_of(matrix, row, col);
    const int64_t bytes = size_of(matrix.dtype);
    words[0] = bytes == 2 ? *static_cast<const uint16_t*>(address)
                          : *static_cast<const uint32_t*>(address);
    if (bytes == 8) words[1] = static_cast<const uint32_t*>(address)[1];
  }

  [[nodiscard]] __device__ __forceinline__ float value(DType dtype) const {
    float result = 0;
    visit_float(dtype, [&](auto stored) {
      memcpy(&stored, words, sizeof(stored));
      result = static_cast<float>(widen(stored));
    });
    return result;
  }
};

template <class S>
__device__ __forceinline__ void set_float(const Matrix& matrix, int64_t row, int64_t col, S value) {
  visit_float(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    row_of<T>(matrix, row)[col] = narrow<T>(static_cast<Sum<T>>(value));
  });
}

}  // namespace tokenyard::detail::cuda
