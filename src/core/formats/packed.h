// A Packed is a checked QuantizedWeight. Kernels take it, and it has the plain way to read one.
#pragma once

#include "core/formats/list.h"

namespace tokenyard::detail {

class Check;

struct Packed {
  bool is_present = false;
  WeightFormat format = WeightFormat::kFp8;
  uint8_t codes_per_byte = 1;
  /// This is true if all rows are aligned vectors of whole runs, which each lie within a block or,
  /// in nvfp4, have two. The two shifts then give a place's block.
  bool is_regular = false;
  uint8_t row_shift = 0;
  uint8_t col_shift = 0;
  int32_t rows = 0;
  int32_t cols = 0;
  int32_t block_rows = 1;
  int32_t block_cols = 1;
  int32_t blocks_down = 0;  // It counts one expert's.
  ConstMatrix codes;
  int64_t expert_stride = 0;
  ConstMatrix scales;
  const uint8_t* zeros = nullptr;
  const float* row_scales = nullptr;
  int64_t row_scale_stride = 0;

  /// This counts one expert's values.
  [[nodiscard]] int64_t values() const { return int64_t{rows} * cols; }

  [[nodiscard]] TOKENYARD_INLINE const uint8_t* codes_of(int64_t expert, int64_t row) const {
    return row_of<uint8_t>(codes, row) + expert * expert_stride;
  }

  /// This is the index of an expert's first scale and zero.
  [[nodiscard]] TOKENYARD_INLINE int64_t first_scale(int64_t expert) const {
    return expert * blocks_down * scales.stride;
  }

  /// Beyond the weight, this gives the last row's.
  [[nodiscard]] TOKENYARD_INLINE float row_scale(int64_t expert, int32_t row) const {
    return row_scales != nullptr ? row_scales[expert * row_scale_stride + lesser(row, rows - 1)]
                                 : 1;
  }

  /// `widen` is the back end's conversion of any float type.
  TOKENYARD_CALLS_ANY
  template <class Format, class Widen>
  [[nodiscard]] TOKENYARD_INLINE Scale scale_at(int64_t index, Widen widen) const {
    Scale scale{0, zeros != nullptr ? zeros[index] & 15U : Format::kDefaultZero};
    if (kTakesByteScales<Format> && scales.dtype == DType::kByte)
      return {byte_scale<Format>(row_of<uint8_t>(scales, 0)[index]), scale.zero};
    visit_float(scales.dtype, [&](auto type) {
      scale.factor = static_cast<float>(widen(row_of<decltype(type)>(scales, 0)[index]));
    });
    return scale;
  }

  /// This calls take(i, value) for `count` values of a row, from `col` on. It serves any shape.
  TOKENYARD_CALLS_ANY
  template <class Widen, class Take>
  TOKENYARD_INLINE void dequantize(int64_t expert, int32_t row, int32_t col, int count, Widen widen,
                                   Take take) const {
    const uint8_t* bytes = codes_of(expert, row);
    int64_t index = first_scale(expert) + row / block_rows * scales.stride + col / block_cols;
    visit_format(format, [&](auto traits) {
      using Format = decltype(traits);
      for (int i = 0, left = block_cols - col % block_cols; i < count; left = block_cols) {
        Scale scale = scale_at<Format>(index++, widen);
        if (Format::kInfo.has_row_scales) scale.factor *= row_scale(expert, row);
        for (const int end = i + lesser(left, count - i); i < end; ++i)
          take(i, Format::value(Format::at(bytes, col + i), scale.zero) * scale.factor);
      }
    });
  }
};

const FormatInfo& checked_format(const Check& check, WeightFormat format);
Packed checked_packed(const Check& check, std::string_view name, const QuantizedWeight& weight,
                      int64_t num_experts);

}  // namespace tokenyard::detail
