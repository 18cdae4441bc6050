// A Layer is an `Experts` that has been checked, once for each call.
#pragma once

#include "core/check.h"
#include "core/gemm/job.h"
#include "tokenyard/experts.h"

namespace tokenyard::detail {

struct Layer {
  Linear up;
  Linear down;
  int32_t num_experts;
  Activation activation = {};
  bool allows_fp8 = false;
  /// This is either weight, if it is offloaded.
  const CachedWeight* cached = nullptr;

  [[nodiscard]] DType dtype() const { return up.weight.dtype; }
  [[nodiscard]] int64_t hidden() const { return up.inputs(); }
  [[nodiscard]] int64_t width() const { return down.inputs(); }
  [[nodiscard]] int64_t packed_values() const {
    return (up.packed.values() + down.packed.values()) * num_experts;
  }
};

// Each of these returns its argument with every stride filled in.
Layer checked_layer(const Check& check, const Experts& experts, DType dtype);
Linear checked_linear(const Check& check, Check::Name name, Check::Name bias_name,
                      const ExpertLinear& linear, int64_t num_experts, DType dtype);
LinearGradients checked_gradients(const Check& check, Check::Name name, LinearGradients gradients,
                                  const Linear& linear, int64_t num_experts);

/// The rows must leave a GEMM over `linear` fewer than 2^31 tiles.
void check_rows(const Check& check, int64_t num_rows, int64_t num_experts, const Linear& linear);

/// This also checks the size of the offsets. Their values are the schedule's concern.
RowMap checked_row_map(const Check& check, const Plan& plan, int64_t num_experts);

}  // namespace tokenyard::detail
