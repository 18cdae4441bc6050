#pragma once

#include "core/formats/codes.h"

namespace tokenyard::detail {

/// A value is (code - zero) times its block's scale.
struct Int4 : UInt4 {
  using Code = UInt4;
  using ByteScale = void;
  static constexpr FormatInfo kInfo{.name = "int4",
                                    .code_dtype = "uint8",
                                    .codes_per_byte = kPerByte,
                                    .has_zeros = true,
                                    .takes_float_scales = true,
                                    .fitted_scales = DType::kBFloat16,
                                    .block = {1, 32}};

  TOKENYARD_INLINE static Scale fit(float low, float high) {
    const uint32_t step = bits_of_float(greater(high / 15 - low / 15, FLT_MIN));
    const float factor = float_from_bits((step + 0x7fff + (step >> 16 & 1)) & 0xffff0000);
    return {factor, nearest(-low / factor, 0)};
  }
};

}  // namespace tokenyard::detail
