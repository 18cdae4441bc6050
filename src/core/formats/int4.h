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
    const float factor = nearest_bfloat16(greater(high / 15 - low / 15, FLT_MIN));
    return {factor, nearest(-low / factor, 0)};
  }
};

}  // namespace tokenyard::detail
