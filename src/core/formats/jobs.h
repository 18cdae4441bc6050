// These are the checked arguments of quantising, dequantising and padding.
#pragma once

#include "core/formats/packed.h"
#include "core/gemm/linear.h"
#include "core/gemm/schedule.h"

namespace tokenyard::detail {

/// Blocks are numbered through all experts, and block b gets the b-th scale.
struct QuantizeJob {
  ConstMatrix weight;
  Packed like;  // These are the outputs, as they will be read.
  int64_t num_blocks;

  struct Place {
    int64_t row;  // It is a row of `weight` and of the codes.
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

  /// `row` counts through all experts.
  [[nodiscard]] TOKENYARD_INLINE float& row_scale(int64_t row) const {
    return const_cast<float*>(
        like.row_scales)[row / like.rows * like.row_scale_stride + row % like.rows];
  }

  /// This gives the scale that the block's values are divided by, and stores it if `stores`. The
  /// extremes are infinite if any value is not finite. Any row scales must be ready.
  template <class Format>
  [[nodiscard]] TOKENYARD_INLINE Scale fit(const Place& at, float low, float high,
                                           bool stores = true) const {
    const float of_row = Format::kInfo.has_row_scales ? row_scale(at.row) : 1;
    const Scale scale = -low <= FLT_MAX && high <= FLT_MAX
                            ? Format::fit(low / of_row, high / of_row)
                            : Scale{float_from_bits(kNanBits)};
    if (stores) store<Format>(at, scale);
    return {scale.factor * of_row, scale.zero};
  }

  /// This writes the byte that starts at column `col`. value_at(col) reads that row.
  TOKENYARD_CALLS_ANY
  template <class Format, class ValueAt>
  TOKENYARD_INLINE void encode(int64_t row, int32_t col, Scale scale, ValueAt value_at) const {
    uint32_t byte = 0;
    for (int i = 0; i < Format::kPerByte && scale.factor > 0; ++i)
      byte |= nearest_finite<Format>(value_at(col + i) / scale.factor, scale) << i * Format::kBits;
    const_cast<uint8_t*>(like.codes_of(0, row))[col / Format::kPerByte] =
        static_cast<uint8_t>(byte);
  }

 private:
  template <class Format>
  TOKENYARD_INLINE void store(const Place& at, Scale scale) const {
    const uint32_t bits = bits_of_float(scale.factor);
    void* scales = const_cast<void*>(like.scales.data);
    if constexpr (Format::kInfo.fitted_scales == DType::kByte) {
      static_cast<uint8_t*>(scales)[at.scale] =
          static_cast<uint8_t>(Format::ByteScale::byte_of(scale.factor));
    } else if constexpr (Format::kInfo.fitted_scales == DType::kBFloat16) {
      static_cast<uint16_t*>(scales)[at.scale] = static_cast<uint16_t>(bits >> 16);
    } else {
      static_cast<uint32_t*>(scales)[at.scale] = bits;
    }
    if constexpr (Format::kInfo.has_zeros)
      const_cast<uint8_t*>(like.zeros)[at.scale] = static_cast<uint8_t>(scale.zero);
  }

  /// This returns the nearest code whose value is finite in the weight's own dtype. Each step
  /// towards zero is smaller than the gap between any two codes.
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

/// These are the experts from `first` on. For a GEMM, a job leaves out those without rows in the
/// `whole` schedule, and lists the others' tiles in `part`, which numbers them from 0.
struct StagedExperts {
  int32_t first = 0;
  Schedule whole = {};
  Schedule part = {};

  [[nodiscard]] TOKENYARD_INLINE bool skips(int64_t expert) const {
    return whole.segments != nullptr && whole.segments[expert].tiles() == 0;
  }

  /// Each of `threads` threads calls this once.
  TOKENYARD_INLINE void list_tiles(int32_t thread, int32_t threads) const {
    if (whole.segments == nullptr) return;
    const Segment last = whole.segments[first + part.num_experts - 1];
    const int32_t skipped = whole.segments[first].first_tile;
    const int32_t count = last.first_tile + last.tiles() - skipped;
    for (int32_t i = thread; i < count; i += threads) {
      const Segment own = whole.tiles[skipped + i];
      part.tiles[i] = {own.expert - first, own.begin, own.end, own.first_tile - skipped};
    }
    if (thread == 0) *part.num_tiles = count;
  }
};

/// With `pads`, zeros fill up the last vector of each row of `out`.
struct DequantizeJob {
  Packed packed;
  Matrix out;
  StagedExperts experts = {};
  bool pads = false;
};

/// This copies dense weights to aligned rows, and zeros fill up the last vector of each.
struct PadJob {
  Linear from;
  Matrix out;
  StagedExperts experts = {};
  /// With this, `out` gets the token of each row of `experts.whole`, whose `own_rows` it fills.
  bool gathers = false;

  /// This counts the rows that each expert has in `out`.
  [[nodiscard]] TOKENYARD_INLINE int64_t rows() const {
    return gathers ? out.rows : from.weight.rows;
  }
};

}  // namespace tokenyard::detail
