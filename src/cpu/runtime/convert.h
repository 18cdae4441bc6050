// These convert between stored floats and sums, in portable code. Rounding is to nearest even.
#pragma once

#include <bit>
#include <cstdint>

#include "core/common.h"

namespace tokenyard::detail::cpu {

inline float widen(float value) { return value; }
inline double widen(double value) { return value; }
inline float widen(BFloat16 value) { return std::bit_cast<float>(uint32_t{value.bits} << 16); }

inline float widen(Half value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const uint32_t rest = value.bits & 0x7fffU;
  const uint32_t subnormal = std::bit_cast<uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  const uint32_t rebias = rest >= 0x7c00 ? 255 - 31 : 127 - 15;
  return std::bit_cast<float>(sign | (rest < 0x400 ? subnormal : (rest << 13) + (rebias << 23)));
}

template <class T>
T narrow(Sum<T> value) {
  return value;
}

template <>
inline BFloat16 narrow<BFloat16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<uint16_t>(is_nan ? 0x7fffU : rounded >> 16)};
}

template <>
inline Half narrow<Half>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rest = bits & 0x7fffffffU;
  if (rest > 0x7f800000U) return {0x7fff};
  // Near 0.5, floats are 2^-24 apart like subnormal halves, so this addition does the rounding.
  const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(rest) + 0.5F) & 0x7ffU;
  const uint32_t normal = (rest - ((127U - 15U) << 23) + 0xfffU + ((rest >> 13) & 1U)) >> 13;
  const uint32_t magnitude = rest < (127U - 14U) << 23 ? subnormal : lesser(normal, 0x7c00U);
  return {static_cast<uint16_t>(((bits >> 16) & 0x8000U) | magnitude)};
}

/// This reads an element of a matrix of any float dtype.
template <class S>
S float_at(const ConstMatrix& matrix, int64_t row, int64_t col) {
  S value = 0;
  visit_float(matrix.dtype,
              [&]<class T>(T) { value = static_cast<S>(widen(row_of<T>(matrix, row)[col])); });
  return value;
}

inline void set_float(const Matrix& matrix, int64_t row, int64_t col, double value) {
  visit_float(matrix.dtype, [&]<class T>(T) {
    row_of<T>(matrix, row)[col] = narrow<T>(static_cast<Sum<T>>(value));
  });
}

}  // namespace tokenyard::detail::cpu
