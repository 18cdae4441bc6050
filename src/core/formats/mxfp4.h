#pragma once

#include "core/formats/codes.h"

namespace tokenyard::detail {

/// A value is an e2m1 code times a power of two.
struct Mxfp4 : E2m1 {
  using Code = E2m1;
  using ByteScale = E8m0;
  static constexpr FormatInfo kInfo{.name = "mxfp4",
                                    .code_dtype = "uint8",
                                    .codes_per_byte = kPerByte,
                                    .byte_scale_dtype = "float8_e8m0fnu",
                                    .fitted_scales = DType::kByte,
                                    .block = {1, 32},
                                    .has_fixed_block = true,
                                    .has_cheap_scales = true};

  /// The scale is the least that brings the block within 7, up to which 6 is the nearest code.
  TOKENYARD_INLINE static Scale fit(float low, float high) {
    const uint32_t exponent = (bits_of_float(fabsf(greater(-low, high))) + 0x1fffff) >> 23;
    return {E8m0::value(lesser(greater(exponent, 3U), 254U) - 2)};
  }
};

}  // namespace tokenyard::detail
