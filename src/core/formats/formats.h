// One traits type for each packed format: what a code means, and how a block is fitted.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "core/common.h"
#include "tokenyard/quantized.h"

namespace tokenyard::detail {

TOKENYARD_INLINE float float_from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

TOKENYARD_INLINE uint32_t bits_of_float(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  return bits;
}

constexpr uint32_t kNanBits = 0x7fc00000;

/// Byte 0 is a subnormal and 255 is NaN, and both have the top bit of the mantissa.
TOKENYARD_INLINE float from_e8m0(uint32_t byte) {
  return float_from_bits(byte << 23 | (byte - 1 >= 254 ? 1U << 22 : 0));
}

/// A float with a sign, kExponent bits and kMantissa bits, which has subnormals and no infinity.
template <int kExponent, int kMantissa>
struct Minifloat {
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr float kStepsPerUnit = 1 << (kBias - 1 + kMantissa);  // among the subnormals
  static constexpr int kShift = 23 - kMantissa;

  TOKENYARD_INLINE static float value(uint32_t code) {
    const uint32_t size = code & (kSign - 1);
    const float value = size < 1U << kMantissa
                            ? static_cast<float>(size) / kStepsPerUnit
                            : float_from_bits((size << kShift) + ((127U - kBias) << 23));
    return (code & kSign) != 0 ? -value : value;
  }

  /// Ties go to even, and larger values to `largest`.
  TOKENYARD_INLINE static uint32_t nearest(float value, float largest) {
    const float size = lesser(fabsf(value), largest);
    const uint32_t bits = bits_of_float(size) - ((127U - kBias) << 23);
    const uint32_t code = size * kStepsPerUnit < (1 << kMantissa)
                              ? static_cast<uint32_t>(rintf(size * kStepsPerUnit))
                              : (bits + (1U << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    return code | (bits_of_float(value) >> 31) * kSign;
  }
};

/// What a block's codes share.
struct Scale {
  float factor;
  uint32_t zero = 0;
};

// Each format has:
//   value(code, zero), a code's value before it is scaled;
//   fit(low, high), the Scale of a block with these finite extremes, where low <= 0 <= high;
//   nearest(value, zero), the code for a value that has been divided by the factor.

struct Fp8 {
  static constexpr std::string_view kName = "fp8";
  static constexpr int kBits = 8;
  static constexpr bool kHasZeros = false;
  static constexpr bool kTakesFloatScales = true;
  static constexpr bool kTakesByteScales = true;
  static constexpr DType kFittedScales = DType::kFloat32;
  static constexpr float kLargest = 448;

  TOKENYARD_INLINE static float value(uint32_t code, uint32_t) {
    return (code & 0x7f) == 0x7f ? float_from_bits(kNanBits) : Minifloat<4, 3>::value(code);
  }
  TOKENYARD_INLINE static Scale fit(float low, float high) {
    return {greater(greater(-low, high) / kLargest, FLT_MIN)};
  }
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t) {
    return Minifloat<4, 3>::nearest(value, kLargest);
  }
};

struct Mxfp4 {
  static constexpr std::string_view kName = "mxfp4";
  static constexpr int kBits = 4;
  static constexpr bool kHasZeros = false;
  static constexpr bool kTakesFloatScales = false;
  static constexpr bool kTakesByteScales = true;
  static constexpr DType kFittedScales = DType::kByte;

  TOKENYARD_INLINE static float value(uint32_t code, uint32_t) {
    return Minifloat<2, 1>::value(code);
  }
  /// The least power of two that brings the block within 7, up to which 6 is the nearest code.
  TOKENYARD_INLINE static Scale fit(float low, float high) {
    const uint32_t exponent = (bits_of_float(fabsf(greater(-low, high))) + 0x1fffff) >> 23;
    return {from_e8m0(lesser(greater(exponent, 3U), 254U) - 2)};
  }
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t) {
    return Minifloat<2, 1>::nearest(value, 6);
  }
};

struct Int4 {
  static constexpr std::string_view kName = "int4";
  static constexpr int kBits = 4;
  static constexpr bool kHasZeros = true;
  static constexpr bool kTakesFloatScales = true;
  static constexpr bool kTakesByteScales = false;
  static constexpr DType kFittedScales = DType::kBFloat16;
  static constexpr uint32_t kDefaultZero = 8;

  TOKENYARD_INLINE static float value(uint32_t code, uint32_t zero) {
    return static_cast<float>(static_cast<int32_t>(code - zero));
  }
  TOKENYARD_INLINE static Scale fit(float low, float high) {
    const uint32_t step = bits_of_float(greater(high / 15 - low / 15, FLT_MIN));
    const float factor = float_from_bits((step + 0x7fff + (step >> 16 & 1)) & 0xffff0000);
    return {factor, nearest(-low / factor, 0)};
  }
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t zero) {
    return static_cast<uint32_t>(fminf(fmaxf(rintf(value) + static_cast<float>(zero), 0), 15));
  }
};

constexpr bool is_known(WeightFormat format) { return format <= WeightFormat::kInt4; }

/// Calls visit(traits) for a known format. A kernel's results are then set on every path.
TOKENYARD_CALLS_ANY
template <class Visit>
TOKENYARD_INLINE void visit_format(WeightFormat format, Visit&& visit) {
  switch (format) {
    case WeightFormat::kFp8:
      return visit(Fp8{});
    case WeightFormat::kMxfp4:
      return visit(Mxfp4{});
    case WeightFormat::kInt4:
      break;
  }
  visit(Int4{});
}

}  // namespace tokenyard::detail
