// A Packed is a checked QuantizedWeight. Kernels take it, and it has the plain way to read one.
#pragma once

#include "core/cache/entries.h"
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
  /// Like `expert_stride`, these count the elements from one entry to the next.
  int64_t scale_stride = 0;
  int64_t zero_stride = 0;
  int64_t row_scale_stride = 0;
  Entries entries = {};

  /// This counts one expert's values.
  [[nodiscard]] int64_t values() const { return int64_t{rows} * cols; }

  [[nodiscard]] TOKENYARD_INLINE const uint8_t* codes_of(int64_t expert, int64_t row) const {
    return row_of<uint8_t>(codes, row) + entries.of(expert) * expert_stride;
  }

  [[nodiscard]] TOKENYARD_INLINE const void* scales_of(int64_t expert) const {
    return address_of(scales, 0, entries.of(expert) * scale_stride);
  }
  [[nodiscard]] TOKENYARD_INLINE const uint8_t* zeros_of(int64_t expert) const {
    return zeros != nullptr ? zeros + entries.of(expert) * zero_stride : nullptr;
  }
  [[nodiscard]] TOKENYARD_INLINE const float* row_scales_of(int64_t expert) const {
    return row_scales != nullptr ? row_scales + entries.of(expert) * row_scale_stride : nullptr;
  }

  /// Beyond the weight, this gives the last row's.
  [[nodiscard]] TOKENYARD_INLINE float row_scale(int64_t expert, int32_t row) const {
    return row_scales != nullptr ? row_scales_of(expert)[lesser(row, rows - 1)] : 1;
  }

  /// `index` counts within the expert, and `widen` is the back end's conversion of any float type.
  TOKENYARD_CALLS_ANY
  template <class Format, class Widen>
  [[nodiscard]] TOKENYARD_INLINE Scale scale_at(int64_t expert, int64_t index, Widen widen) const {
    const void* own = scales_of(expert);
    Scale scale{0, zeros != nullptr ? zeros_of(expert)[index] & 15U : Format::kDefaultZero};
    if (kTakesByteScales<Format> && scales.dtype == DType::kByte)
      return {byte_scale<Format>(static_cast<const uint8_t*>(own)[index]), scale.zero};
    visit_float(scales.dtype, [&](auto type) {
      scale.factor = static_cast<float>(widen(static_cast<const decltype(type)*>(own)[index]));
    });
    return scale;
  }

  /// This calls take(i, value) for `count` values of a row, from `col` on. It serves any shape.
  TOKENYARD_CALLS_ANY
  template <class Widen, class Take>
  TOKENYARD_INLINE void dequantize(int64_t expert, int32_t row, int32_t col, int count, Widen widen,
                                   Take take) const {
    const uint8_t* bytes = codes_of(expert, row);
    int64_t index = row / block_rows * scales.stride + col / block_cols;
    visit_format(format, [&](auto traits) {
      using Format = decltype(traits);
      for (int i = 0, left = block_cols - col % block_cols; i < count; left = block_cols) {
        Scale scale = scale_at<Format>(expert, index++, widen);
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
