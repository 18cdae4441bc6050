// Packed formats are made of these small number types, and described by a FormatInfo.
#pragma once

#include <cfloat>
#include <cmath>
#include <string_view>

#include "core/common.h"
#include "tokenyard/quantized.h"

namespace tokenyard::detail {

/// A run is this many adjacent codes of a row. Fast kernels dequantise a run with one scale,
/// or in nvfp4 with two.
constexpr int kRun = 32;
constexpr uint32_t kNanBits = 0x7fc00000;

/// The codes of a block share one of these.
struct Scale {
  float factor;
  uint32_t zero = 0;
};

/// Checks and Python know this much of a format. Dtypes have PyTorch's names.
struct FormatInfo {
  std::string_view name;
  std::string_view code_dtype;
  int codes_per_byte;
  bool has_zeros = false;
  bool takes_float_scales = false;
  std::string_view byte_scale_dtype = {};  // It is empty if scales are never bytes.
  DType fitted_scales;
  WeightBlock block;
  bool has_fixed_block = false;
  bool has_row_scales = false;
  /// Scales that are powers of two take the fewest instructions, which shifts the best tiling.
  bool has_cheap_scales = false;

  [[nodiscard]] constexpr bool has_two_scales_per_run() const {
    return has_fixed_block && block.inputs == kRun / 2;
  }
};

/// Codes fill each byte from its lowest bit. A code type adds value(code, zero), the value before
/// scaling, and its inverse, nearest(value, zero).
template <int Bits>
struct CodeLayout {
  static constexpr int kBits = Bits;
  static constexpr int kPerByte = 8 / kBits;
  static constexpr int kPerWord = 32 / kBits;
  static constexpr int kRunBytes = kRun / kPerByte;
  static constexpr uint32_t kDefaultZero = 0;

  TOKENYARD_INLINE static uint32_t at(const uint8_t* row, int32_t col) {
    return row[col / kPerByte] >> col % kPerByte * kBits & ((1U << kBits) - 1);
  }
};

/// This float has a sign, kExponent bits and kMantissa bits. It has subnormals, and no infinity.
template <int kExponent, int kMantissa, int kLargest>
struct Minifloat : CodeLayout<1 + kExponent + kMantissa> {
  static constexpr uint32_t kSign = 1U << (kExponent + kMantissa);
  static constexpr int kBias = (1 << (kExponent - 1)) - 1;
  static constexpr float kSubnormalsPerUnit = 1 << (kBias - 1 + kMantissa);
  static constexpr int kShift = 23 - kMantissa;

  /// Any code beyond the largest value is NaN.
  TOKENYARD_INLINE static float value(uint32_t code, uint32_t) {
    const uint32_t size = code & (kSign - 1);
    const float value = size < 1U << kMantissa
                            ? static_cast<float>(size) / kSubnormalsPerUnit
                            : float_from_bits((size << kShift) + ((127U - kBias) << 23));
    return value > kLargest ? float_from_bits(kNanBits) : (code & kSign) != 0 ? -value : value;
  }

  /// Ties go to even, and values that are too large saturate.
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t) {
    const float size = lesser<float>(fabsf(value), kLargest);
    const uint32_t bits = bits_of_float(size) - ((127U - kBias) << 23);
    const uint32_t code = size * kSubnormalsPerUnit < (1 << kMantissa)
                              ? static_cast<uint32_t>(rintf(size * kSubnormalsPerUnit))
                              : (bits + (1U << (kShift - 1)) - 1 + (bits >> kShift & 1)) >> kShift;
    return code | (bits_of_float(value) >> 31) * kSign;
  }
};

using E4m3 = Minifloat<4, 3, 448>;
using E2m1 = Minifloat<2, 1, 6>;

struct UInt4 : CodeLayout<4> {
  static constexpr uint32_t kDefaultZero = 8;

  TOKENYARD_INLINE static float value(uint32_t code, uint32_t zero) {
    return static_cast<float>(static_cast<int32_t>(code - zero));
  }
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t zero) {
    return static_cast<uint32_t>(fminf(fmaxf(rintf(value) + static_cast<float>(zero), 0), 15));
  }
};

struct SInt8 : CodeLayout<8> {
  TOKENYARD_INLINE static float value(uint32_t code, uint32_t) {
    return static_cast<float>(static_cast<int32_t>(code ^ 128) - 128);
  }
  TOKENYARD_INLINE static uint32_t nearest(float value, uint32_t) {
    return static_cast<int32_t>(fminf(fmaxf(rintf(value), -128), 127)) & 255;
  }
};

/// The value must be finite.
TOKENYARD_INLINE float nearest_bfloat16(float value) {
  const uint32_t bits = bits_of_float(value);
  return float_from_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

struct E4m3Scale {
  TOKENYARD_INLINE static float value(uint32_t byte) { return E4m3::value(byte, 0); }
  TOKENYARD_INLINE static uint32_t byte_of(float value) {
    return bits_of_float(value) == kNanBits ? 0x7f : E4m3::nearest(value, 0);
  }
};

/// This scale is a power of two. Byte 0 is a subnormal and 255 is NaN, and both set the top bit of
/// the mantissa.
struct E8m0 {
  TOKENYARD_INLINE static float value(uint32_t byte) {
    return float_from_bits(byte << 23 | (byte - 1 >= 254 ? 1U << 22 : 0));
  }
  TOKENYARD_INLINE static uint32_t byte_of(float value) { return bits_of_float(value) >> 23; }
};

}  // namespace tokenyard::detail
