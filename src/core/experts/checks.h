// The checks that the expert layer's functions share.
#pragma once

#include <cstdint>
#include <optional>

#include "core/check.h"
#include "core/gemm/job.h"
#include "core/strides.h"
#include "tokenyard/experts.h"

namespace tokenyard::detail {

Linear checked_linear(const Check& check, Check::Name name, Check::Name bias_name,
                      const ExpertLinear& linear, int64_t num_experts, DType dtype);

struct CheckedExperts {
  Linear up;
  Linear down;
  int32_t count;
  Activation activation;
  Experts given;

  CheckedExperts(const Check& check, const Experts& experts, DType dtype);

  [[nodiscard]] DType dtype() const { return up.weight.dtype; }
  [[nodiscard]] int64_t hidden() const { return up.inputs(); }
  [[nodiscard]] int64_t width() const { return down.inputs(); }
};

/// Checks the matrices of a forward pass for `num_tokens` tokens with k choices each.
void check_tokens(const Check& check, const ConstMatrix& x, const ConstMatrix& weights,
                  int64_t num_tokens, int64_t k, const CheckedExperts& experts);
void check_sum(const Check& check, const ConstMatrix& x, const Matrix& out,
               const std::optional<ConstMatrix>& add);

/// Checks a result, and returns it.
Matrix checked_result(const Check& check, Check::Name name, const Matrix& out, DType dtype,
                      int64_t rows, int64_t cols, Check::Name what);

void check_gradients(const Check& check, Check::Name name, const LinearGradients& gradients,
                     const Linear& linear, const std::optional<LoRA>& lora, int64_t num_experts);

/// Returns R, which must leave a GEMM over `linear` fewer than 2^31 tiles.
int32_t checked_rows(const Check& check, int64_t num_rows, int64_t num_experts,
                     const Linear& linear);

/// Also checks the offsets' size. Their values are the schedule's concern.
Routes checked_routes(const Check& check, const Plan& plan, int64_t num_experts);

}  // namespace tokenyard::detail
