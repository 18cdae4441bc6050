#pragma once

#include "core/formats/codes.h"

namespace tokenyard::detail {

/// A value is an e4m3 code times its block's scale.
struct Fp8 : E4m3 {
  using Code = E4m3;
  using ByteScale = E8m0;
  static constexpr FormatInfo kInfo{.name = "fp8",
                                    .code_dtype = "float8_e4m3fn",
                                    .codes_per_byte = kPerByte,
                                    .takes_float_scales = true,
                                    .byte_scale_dtype = "float8_e8m0fnu",
                                    .fitted_scales = DType::kFloat32,
                                    .block = {128, 128}};

  TOKENYARD_INLINE static Scale fit(float low, float high) {
    return {greater(greater(-low, high) / 448, FLT_MIN)};
  }
};

}  // namespace tokenyard::detail
