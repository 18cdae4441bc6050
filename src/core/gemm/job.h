// A GemmJob describes a grouped GEMM for every pass and back end. An absent matrix has null data.
#pragma once

#include "core/gemm/gates.h"
#include "core/gemm/linear.h"
#include "core/gemm/rounded.h"
#include "core/gemm/schedule.h"

namespace tokenyard::detail {

/// An epilogue finishes the accumulators before their one rounding. In the first three, those hold
/// `linear`'s outputs for each of an expert's rows, bias included.
enum class Epilogue : uint8_t {
  /// `out` gets them times the row's routing weight if `is_weighted`, and otherwise times `scale`.
  kLinear,
  /// `out` gets their activation, and `pre`, if it is present, gets them as they are.
  kActivate,
  /// They are the gradient of the weighted activation of `pre`. It writes `grad_pre`, `dots` and,
  /// if `out` is present, that weighted activation. Padding rows become zeros.
  kActivateBackward,
  /// Each expert's `out` is its rows' transpose times its rows of `right`, so K runs over its rows.
  kWeightGradient,
};

/// So many of the activation's columns add up to one of `dots`.
constexpr int kDotColumns = 32;

struct GemmJob {
  Epilogue epilogue;
  Schedule schedule = {};
  /// These are [R, n], or with `gathers` what the schedule's tokens index.
  ConstMatrix rows;
  bool gathers = false;
  /// A weight's gradient reads only `allows_tf32` of it.
  Linear linear = {};
  Matrix out = {};
  /// If the kernel needs `rows` in another order, or rounded, they are first put so in `spare`.
  KOrder rows_order = {};
  KOrder out_order = {};
  Matrix spare = {};
  /// An FP8 product reads and writes these. It has an activation's `out` only for a LoRA.
  RoundedRows rounded_rows = {};
  RoundedRows rounded_out = {};

  /// These are a LoRA's second stretch of K: [R, r] rows, which are never gathered, times a dense
  /// map that is transposed as `linear` is.
  ConstMatrix low_rows = {};
  Linear low_linear = {};

  bool is_weighted = false;
  float scale = 1;

  Activation activation = {};
  Matrix pre = {};
  Matrix grad_pre = {};
  /// These are each row's shares of the routing weight's gradient, in the accumulators' dtype.
  Matrix dots = {};
  /// This leaves the accumulators at zero, when backward wants only the weighted activation.
  bool skips_product = false;

  /// This is [R, n], and is finite in padding rows.
  ConstMatrix right = {};
  /// This counts the elements from one expert's `out` to the next.
  int64_t out_stride = 0;
  /// This says whether `out` is stored with the columns of `right` as its rows.
  bool transposes_out = false;

  [[nodiscard]] TOKENYARD_INLINE DType dtype() const { return rows.dtype; }
  [[nodiscard]] TOKENYARD_INLINE bool is_gated() const {
    return activation.layout != Activation::Layout::kUngated;
  }

  /// This is K in the first three forms.
  [[nodiscard]] TOKENYARD_INLINE int32_t size_k() const {
    return skips_product ? 0 : static_cast<int32_t>(rows.cols);
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t low_size_k() const {
    return skips_product ? 0 : static_cast<int32_t>(low_rows.cols);
  }

  /// A gate and its up make one column of the result.
  [[nodiscard]] TOKENYARD_INLINE int accumulators_per_column() const {
    return epilogue == Epilogue::kActivate && is_gated() ? 2 : 1;
  }

  /// This counts the result's columns.
  [[nodiscard]] TOKENYARD_INLINE int32_t width() const {
    return static_cast<int32_t>(epilogue == Epilogue::kWeightGradient ? right.cols
                                : accumulators_per_column() == 2      ? linear.outputs() / 2
                                                                      : linear.outputs());
  }

  /// Only kActivate pairs its accumulators into gates and ups.
  [[nodiscard]] TOKENYARD_INLINE GatedTile outputs_of(int32_t col, int accumulators) const {
    const bool is_paired = accumulators_per_column() == 2;
    return {is_paired ? activation.layout : Activation::Layout::kUngated, width(), col,
            is_paired ? accumulators / 2 : accumulators};
  }

  /// This is the row of `rows` behind a row of the plan, or -1.
  [[nodiscard]] TOKENYARD_INLINE int32_t source(int32_t row) const {
    return gathers ? schedule.tokens[row] : row;
  }

  template <class S>
  [[nodiscard]] TOKENYARD_INLINE S weight(int32_t row) const {
    return static_cast<const S*>(schedule.weights)[row];
  }

  [[nodiscard]] TOKENYARD_INLINE Matrix out_of(int32_t expert) const {
    return {address_of(out, 0, expert * out_stride), out.dtype, out.rows, out.cols, out.stride};
  }
};

/// out[e] is the sum of expert e's rows, each times its routing weight if `is_weighted`. This is a
/// bias's gradient. Each tile is summed first, so a busy expert takes no longer than the others.
struct SegmentSumsJob {
  Schedule schedule;
  ConstMatrix rows;
  bool gathers;
  bool is_weighted;
  Matrix tile_sums;  // This is scratch of [most_tiles, n], in the accumulators' dtype.
  Matrix out;
};

/// A slot's routing weight's gradient is its row's `dots`, plus dot(grad[token], bias[expert]).
struct RoutingGradientJob {
  Schedule schedule;
  RowMap row_map;
  ConstMatrix dots;
  ConstMatrix grad;
  ConstMatrix bias;
  Matrix out;

  [[nodiscard]] TOKENYARD_INLINE int32_t expert(int32_t row) const {
    int32_t low = 0;
    for (int32_t high = schedule.num_experts; high - low > 1;) {
      const int32_t middle = low + (high - low) / 2;
      (schedule.segments[middle].begin <= row ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace tokenyard::detail
