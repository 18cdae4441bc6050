#pragma once

#include "core/formats/codes.h"

namespace tokenyard::detail {

/// A value is a signed byte times its block's scale.
struct Int8 : SInt8 {
  using Code = SInt8;
  using ByteScale = void;
  static constexpr FormatInfo kInfo{.name = "int8",
                                    .code_dtype = "int8",
                                    .codes_per_byte = kPerByte,
                                    .takes_float_scales = true,
                                    .fitted_scales = DType::kBFloat16,
                                    .block = {1, 128}};

  TOKENYARD_INLINE static Scale fit(float low, float high) {
    return {nearest_bfloat16(greater(greater(-low, high) / 127, FLT_MIN))};
  }
};

}  // namespace tokenyard::detail
