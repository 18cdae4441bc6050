// These are the checked arguments of the layer's steps that are no GEMMs.
#pragma once

#include "core/gemm/linear.h"
#include "core/plan/jobs.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

/// Forward, it writes `out`. Backward, it reads `grad` and writes the last two.
struct ActivateJob {
  ConstMatrix pre;
  ConstMatrix weights;
  RowMap row_map;
  Activation activation;
  int64_t width;
  Matrix out = {};
  ConstMatrix grad = {};
  Matrix grad_pre = {};
  Matrix grad_weights = {};

  /// This is a row's slot, or -1 for padding.
  [[nodiscard]] TOKENYARD_INLINE int32_t slot(int32_t row) const {
    return row_map.is_padding(row) ? -1 : row_map.sources[row];
  }
};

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

/// This converts a factor to another dtype and layout. Where `out` is the larger, it gets zeros.
struct CopyFactorJob {
  int32_t num_experts;
  ConstFactor in;
  Factor out;
  KOrder order;  // This is that of the columns of `out`.
};

}  // namespace tokenyard::detail
