// Checked arguments of the steps that only LoRA needs.
#pragma once

#include <cstdint>

#include "core/common.h"
#include "tokenyard/lora.h"

namespace tokenyard::detail {

/// A factor as a matrix of one row, which `place_in` indexes.
template <class Void>
TOKENYARD_INLINE MatrixView<Void> elements_of(const FactorView<Void>& factor) {
  return {factor.data, factor.dtype, 1, 0, 0};
}

template <class Void>
TOKENYARD_INLINE int64_t place_in(const FactorView<Void>& factor, int64_t expert, int64_t row,
                                  int64_t col) {
  return expert * factor.expert_stride + row * factor.row_stride + col * factor.col_stride;
}

template <class Void>
FactorView<Void> transpose(const FactorView<Void>& of) {
  return {of.data, of.dtype, of.cols, of.rows, of.expert_stride, of.col_stride, of.row_stride};
}

/// Converts a factor to another dtype and layout. Where `out` is the larger, it gets zeros.
struct CopyFactorJob {
  int32_t num_experts;
  ConstFactor in;
  Factor out;
};

}  // namespace tokenyard::detail
