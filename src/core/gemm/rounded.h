// FP8 products take their rows rounded to e4m3, with a float32 scale for each block of columns.
#pragma once

#include "core/formats/packed.h"

namespace tokenyard::detail {

constexpr int kRoundedShift = 7;
constexpr int kRoundedBlock = 1 << kRoundedShift;

/// These rows are absent if they have no columns, and otherwise have a multiple of 16.
struct RoundedRows {
  Matrix codes = {};
  Matrix scales = {};

  /// This is never more than a row of 16-bit values takes.
  static int64_t bytes_per_row(int64_t cols) {
    return cols + ceil_div(cols, kRoundedBlock) * size_of(DType::kFloat32);
  }

  static RoundedRows in(const Matrix& memory, int64_t rows, int64_t cols) {
    const Matrix codes(memory.data, DType::kByte, rows, cols);
    void* end = memory.data != nullptr ? address_of(codes, rows) : nullptr;
    return {codes, {end, DType::kFloat32, rows, ceil_div(cols, kRoundedBlock)}};
  }

  [[nodiscard]] bool is_present() const { return codes.cols > 0; }
};

/// A weight with such scales has one for each block of a product, whichever way it is multiplied.
TOKENYARD_INLINE bool has_block_scales(const Packed& packed) {
  return packed.row_shift >= kRoundedShift && packed.col_shift >= kRoundedShift;
}

}  // namespace tokenyard::detail
