// An Adapter adds a LoRA's products to a pass.
//
// Forward, a narrow GEMM projects the rows down to the rank, and those join the weight's product as
// a second stretch of K. Backward does the same with the adjoints, in the other order.
#pragma once

#include "core/experts/gemms.h"

namespace tokenyard::detail {

/// Zeros pad the rank, so that rows of it are whole vectors.
inline int64_t padded_rank(const Linear& linear) { return round_up(linear.lora.a.rows, 8); }

class Adapter {
 public:
  /// Without a LoRA, it takes no scratch and launches nothing.
  Adapter(Arena& arena, const Gemms& gemms, const Linear& linear, bool is_backward);

  /// This converts the factors for the GEMMs, and must be called first.
  void prepare() const;

  /// This adds the low-rank term to a product of the weight. `low` gets the projected rows.
  [[nodiscard]] GemmJob forward(GemmJob job, const Matrix& low) const;
  /// This adds it to a product of the adjoint, after `project_gradient`.
  [[nodiscard]] GemmJob backward(GemmJob job) const;

  /// This writes low = scale * inputs a'.
  void project_inputs(const Operand& inputs, const Matrix& low) const;
  /// This keeps scale * grad b, which `backward` and `gradient_of_a` need.
  void project_gradient(const Operand& grad) const;

  void gradient_of_a(const Operand& inputs, const LinearGradients& out) const;
  /// `low` is what `project_inputs` gave.
  void gradient_of_b(const Operand& grad, const ConstMatrix& low, const LinearGradients& out) const;

  /// This is scratch for `forward` and `project_inputs`.
  Matrix low_inputs;

 private:
  /// This is the factor as a weight: in place if it is laid out like its `copy`, and else there.
  [[nodiscard]] Linear as_weight(const ConstFactor& given, const Factor& copy) const;
  void copy_factor(const ConstFactor& in, const Factor& out) const;
  void project(const Operand& in, const Linear& map, const Matrix& low) const;
  /// This writes out = wide' low for each expert.
  void outer_product(const Operand& wide, const ConstMatrix& low, const Factor& out) const;

  const Gemms& gemms_;
  const Linear& linear_;
  int64_t rank_;
  /// These have room for the factors in the weight's dtype and orientation.
  Factor a_;
  Factor b_;
  Matrix low_grad_;
  Matrix gradient_;
};

}  // namespace tokenyard::detail
