#pragma once

#include "core/formats/codes.h"

namespace tokenyard::detail {

/// A value is an e2m1 code times the product of its block's e4m3 scale and its row's scale.
struct Nvfp4 : E2m1 {
  using Code = E2m1;
  using ByteScale = E4m3Scale;
  static constexpr FormatInfo kInfo{.name = "nvfp4",
                                    .code_dtype = "uint8",
                                    .codes_per_byte = kPerByte,
                                    .byte_scale_dtype = "float8_e4m3fn",
                                    .fitted_scales = DType::kByte,
                                    .block = {1, 16},
                                    .has_fixed_block = true,
                                    .has_row_scales = true};

  TOKENYARD_INLINE static Scale fit(float low, float high) {
    return {E4m3Scale::value(E4m3Scale::byte_of(fabsf(greater(-low, high)) / 6))};
  }

  /// All rows of an expert get one scale, as checkpoints have no room for more. It is a power of
  /// two, so that its inverse, which some of them store, is exact.
  TOKENYARD_INLINE static float fit_rows(float largest) {
    const float least = greater(lesser(largest, FLT_MAX) / (6 * 448), 0x1p-117F);
    return float_from_bits((bits_of_float(least) + 0x7fffff) & 0x7f800000);
  }
};

}  // namespace tokenyard::detail
