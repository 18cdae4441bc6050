// A checked QuantizedWeight, as kernels take it, and the plain way to read it.
#pragma once

#include <cstdint>

#include "core/formats/formats.h"

namespace tokenyard::detail {

/// The codes of a row that fast kernels decode together, with one Scale.
constexpr int kRun = 32;

struct Packed {
  bool is_present = false;
  WeightFormat format = WeightFormat::kFp8;
  uint8_t bits = 8;  // of a code
  /// Whether all rows are aligned vectors of whole runs, which each lie within a block, and the two
  /// shifts give a place's block.
  bool is_regular = false;
  uint8_t row_shift = 0;
  uint8_t col_shift = 0;
  int32_t rows = 0;
  int32_t cols = 0;
  int32_t block_rows = 1;
  int32_t block_cols = 1;
  int32_t blocks_down = 0;  // of one expert
  ConstMatrix codes;
  int64_t expert_stride = 0;
  ConstMatrix scales;
  const uint8_t* zeros = nullptr;

  [[nodiscard]] TOKENYARD_INLINE const uint8_t* codes_of(int64_t expert, int64_t row) const {
    return row_of<uint8_t>(codes, row) + expert * expert_stride;
  }

  /// The index of an expert's first scale and zero.
  [[nodiscard]] TOKENYARD_INLINE int64_t first_scale(int64_t expert) const {
    return expert * blocks_down * scales.stride;
  }

  /// `widen` is the back end's, for every float type.
  TOKENYARD_CALLS_ANY
  template <class Widen>
  [[nodiscard]] TOKENYARD_INLINE Scale scale_at(int64_t index, Widen widen) const {
    Scale scale{0, zeros != nullptr ? zeros[index] & 15U : Int4::kDefaultZero};
    if (scales.dtype == DType::kByte) {
      scale.factor = from_e8m0(row_of<uint8_t>(scales, 0)[index]);
    } else {
      visit_float(scales.dtype, [&](auto type) {
        scale.factor = static_cast<float>(widen(row_of<decltype(type)>(scales, 0)[index]));
      });
    }
    return scale;
  }

  /// Calls take(i, value) for `count` values of a row, from `col` on. It serves any shape.
  TOKENYARD_CALLS_ANY
  template <class Widen, class Take>
  TOKENYARD_INLINE void decode(int64_t expert, int32_t row, int32_t col, int count, Widen widen,
                               Take take) const {
    const uint8_t* bytes = codes_of(expert, row);
    int64_t index = first_scale(expert) + row / block_rows * scales.stride + col / block_cols;
    visit_format(format, [&](auto traits) {
      using Format = decltype(traits);
      for (int i = 0, left = block_cols - col % block_cols; i < count; left = block_cols) {
        const Scale scale = scale_at(index++, widen);
        for (const int end = i + lesser(left, count - i); i < end; ++i) {
          const int32_t at = col + i;
          const uint32_t code = Format::kBits == 8 ? bytes[at] : bytes[at / 2] >> at % 2 * 4 & 15;
          take(i, Format::value(code, scale.zero) * scale.factor);
        }
      }
    });
  }
};

/// Block b of all experts' gets the b-th scale.
struct QuantizeJob {
  ConstMatrix weight;
  Packed like;  // the outputs, as they will be read
  int64_t num_blocks;

  struct Place {
    int64_t row;  // of `weight` and of the codes
    int32_t col;
    int32_t rows;
    int32_t cols;
    int64_t scale;
  };

  [[nodiscard]] TOKENYARD_INLINE Place place(int64_t block) const {
    const int64_t down = block / like.scales.cols;
    const int64_t across = block % like.scales.cols;
    const auto row = static_cast<int32_t>(down % like.blocks_down * like.block_rows);
    const auto col = static_cast<int32_t>(across * like.block_cols);
    return {down / like.blocks_down * like.rows + row, col,
            lesser(like.block_rows, like.rows - row), lesser(like.block_cols, like.cols - col),
            down * like.scales.stride + across};
  }

  /// The extremes are infinite if any value is not finite.
  template <class Format>
  [[nodiscard]] TOKENYARD_INLINE static Scale fit(float low, float high) {
    return -low <= FLT_MAX && high <= FLT_MAX ? Format::fit(low, high)
                                              : Scale{float_from_bits(kNanBits)};
  }

  /// Each fitted dtype is some bits of a float32.
  template <class Format>
  TOKENYARD_INLINE void store(const Place& at, Scale scale) const {
    const uint32_t bits = bits_of_float(scale.factor);
    void* scales = const_cast<void*>(like.scales.data);
    if constexpr (Format::kFittedScales == DType::kByte) {
      static_cast<uint8_t*>(scales)[at.scale] = static_cast<uint8_t>(bits >> 23);
    } else if constexpr (Format::kFittedScales == DType::kBFloat16) {
      static_cast<uint16_t*>(scales)[at.scale] = static_cast<uint16_t>(bits >> 16);
    } else {
      static_cast<uint32_t*>(scales)[at.scale] = bits;
    }
    if constexpr (Format::kHasZeros)
      const_cast<uint8_t*>(like.zeros)[at.scale] = static_cast<uint8_t>(scale.zero);
  }

  /// Writes the byte that starts at column `col`. value_at(col) reads that row.
  TOKENYARD_CALLS_ANY
  template <class Format, class ValueAt>
  TOKENYARD_INLINE void encode(int64_t row, int32_t col, Scale scale, ValueAt value_at) const {
    constexpr int kPerByte = 8 / Format::kBits;
    uint32_t byte = 0;
    for (int i = 0; i < kPerByte && scale.factor > 0; ++i)
      byte |= nearest_finite<Format>(value_at(col + i) / scale.factor, scale) << i * Format::kBits;
    const_cast<uint8_t*>(like.codes_of(0, row))[col / kPerByte] = static_cast<uint8_t>(byte);
  }

 private:
  /// Returns the nearest code whose value is finite in the weight's own dtype. Each step towards
  /// zero is smaller than the gap between any two codes.
  template <class Format>
  [[nodiscard]] TOKENYARD_INLINE uint32_t nearest_finite(float scaled, Scale scale) const {
    const float overflow = weight.dtype == DType::kFloat16    ? 65520
                           : weight.dtype == DType::kBFloat16 ? 0x1.ffp127F
                                                              : INFINITY;
    for (;; scaled *= 0.96875F) {
      const uint32_t code = Format::nearest(scaled, scale.zero);
      if (fabsf(Format::value(code, scale.zero) * scale.factor) < overflow) return code;
    }
  }
};

}  // namespace tokenyard::detail
