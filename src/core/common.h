// These small helpers compile for the host and for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/inline.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

/// Rows of T are summed in this type.
template <class T>
using Sum = std::conditional_t<std::is_same_v<T, double>, double, float>;

TOKENYARD_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
TOKENYARD_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T>
TOKENYARD_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TOKENYARD_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class To, class From>
TOKENYARD_INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}
TOKENYARD_INLINE float float_from_bits(uint32_t bits) { return bits_as<float>(bits); }
TOKENYARD_INLINE uint32_t bits_of_float(float value) { return bits_as<uint32_t>(value); }

struct DTypeInfo {
  const char* name;  // This is PyTorch's.
  uint32_t bytes;
  bool is_float;
};

/// These are in the order of DType.
constexpr DTypeInfo kDTypes[] = {{"uint8", 1, false},  {"int32", 4, false},   {"int64", 8, false},
                                 {"float16", 2, true}, {"bfloat16", 2, true}, {"float32", 4, true},
                                 {"float64", 8, true}};
constexpr int kNumDTypes = static_cast<int>(DType::kFloat64) + 1;
static_assert(sizeof(kDTypes) == kNumDTypes * sizeof(DTypeInfo));

/// These hold four bits for each dtype, which a kernel looks up without a branch.
template <auto Field>
constexpr uint32_t kDTypeFields = [] {
  uint32_t bits = 0;
  for (int i = 0; i < kNumDTypes; ++i) bits |= uint32_t{kDTypes[i].*Field} << 4 * i;
  return bits;
}();

TOKENYARD_INLINE constexpr int64_t size_of(DType dtype) {
  return kDTypeFields<&DTypeInfo::bytes> >> 4 * static_cast<int>(dtype) & 15;
}

constexpr bool is_float(DType dtype) {
  return (kDTypeFields<&DTypeInfo::is_float> >> 4 * static_cast<int>(dtype) & 1) != 0;
}

/// Values of a float dtype are summed in this dtype.
constexpr DType sum_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

/// This calls visit(T{}) with the element type of a float dtype. Kernels branch here, and
/// comparisons are quicker than a switch's jump table, so the assertion stands in for its check.
TOKENYARD_CALLS_ANY
template <class Visit>
TOKENYARD_INLINE void visit_float(DType dtype, Visit&& visit) {
  static_assert(kNumDTypes == 7, "a new float dtype needs a branch here");
  if (dtype == DType::kFloat32) {
    visit(float{});
  } else if (dtype == DType::kBFloat16) {
    visit(BFloat16{});
  } else if (dtype == DType::kFloat16) {
    visit(Half{});
  } else {
    visit(double{});
  }
}

template <class T>
TOKENYARD_INLINE const T* row_of(const ConstMatrix& matrix, int64_t row) {
  return static_cast<const T*>(matrix.data) + row * matrix.stride;
}

template <class T>
TOKENYARD_INLINE T* row_of(const Matrix& matrix, int64_t row) {
  return static_cast<T*>(matrix.data) + row * matrix.stride;
}

/// This is the address of an element of any dtype.
template <class Void>
TOKENYARD_INLINE Void* address_of(const MatrixView<Void>& matrix, int64_t row, int64_t col = 0) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(matrix.data) + (row * matrix.stride + col) * size_of(matrix.dtype);
}

template <class Void>
MatrixView<Void> as_bytes(const MatrixView<Void>& matrix) {
  const int64_t size = size_of(matrix.dtype);
  return {matrix.data, DType::kByte, matrix.rows, matrix.cols * size, matrix.stride * size};
}

/// This reads an element of an int32 or int64 matrix.
TOKENYARD_INLINE int64_t integer_at(const ConstMatrix& matrix, int64_t row, int64_t col) {
  return matrix.dtype == DType::kInt64 ? row_of<int64_t>(matrix, row)[col]
                                       : row_of<int32_t>(matrix, row)[col];
}

/// This returns `index` if it lies in [0, limit), else -1. Every caller's index passes through it.
TOKENYARD_INLINE int32_t checked_index(int64_t index, int32_t limit) {
  return static_cast<uint64_t>(index) < static_cast<uint64_t>(limit) ? static_cast<int32_t>(index)
                                                                     : -1;
}

TOKENYARD_INLINE int32_t checked_index(int32_t index, int32_t limit) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(limit) ? index : -1;
}

}  // namespace tokenyard::detail
