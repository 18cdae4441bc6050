// A LoRA in the form that the GEMMs take, and the products that it adds to a pass.
//
// Forward, the rows are first taken down to the rank, and those join the weight's product as a
// second stretch of depth. Backward, the same is done with the adjoints, in the other order.
#pragma once

#include <cstdint>

#include "core/experts/checks.h"
#include "core/experts/passes.h"

namespace tokenyard::detail {

/// The rank, with zeros that make rows of it whole vectors. 0 without a LoRA.
inline int64_t padded_rank(const std::optional<LoRA>& lora) {
  return lora ? round_up(lora->a.rows, 8) : 0;
}

/// The rows that a product takes, in row order or gathered from tokens.
struct Operand {
  ConstMatrix rows;
  bool gathers = false;
};

class Adapter {
 public:
  /// Takes its scratch from `arena`. Without a LoRA it takes none, and does nothing.
  Adapter(Arena& arena, const ExpertLinear& linear, int32_t num_experts, int64_t num_rows,
          bool is_backward);

  /// Comes before all else.
  void prepare(const Passes& run) const;

  /// Adds the low-rank term to a product of the weight. `low` gets the job's rows at the rank.
  [[nodiscard]] GemmJob forward(const Passes& run, GemmJob job, const Matrix& low) const;
  /// The same for a product of its adjoint, after `take_gradient`.
  [[nodiscard]] GemmJob backward(GemmJob job) const;

  /// low = scale * inputs a'.
  void take_inputs(const Passes& run, const Operand& inputs, const Matrix& low) const;
  /// Keeps scale * grad b.
  void take_gradient(const Passes& run, const Operand& grad) const;

  /// After `take_gradient`.
  void gradient_of_a(const Passes& run, const Operand& inputs, const LinearGradients& out) const;
  /// `low` is what `take_inputs` gave.
  void gradient_of_b(const Passes& run, const Operand& grad, const ConstMatrix& low,
                     const LinearGradients& out) const;

  /// Scratch for `forward` and `take_inputs`.
  Matrix low_inputs;

 private:
  /// A factor, and room for it in the weight's dtype and orientation.
  struct Own {
    ConstFactor given;
    Factor copy;

    [[nodiscard]] Linear linear(bool transposed) const;
  };

  void project(const Passes& run, const Operand& in, const Linear& map, const Matrix& low) const;
  /// out = wide' low for each expert.
  void outer_sums(const Passes& run, const Operand& wide, const ConstMatrix& low,
                  const Factor& out) const;

  int64_t rank_;
  int32_t num_experts_;
  bool transposed_;
  bool allows_tf32_;
  float scale_ = 1;
  Own a_;
  Own b_;
  Matrix low_grad_;
  Matrix sums_;
};

}  // namespace tokenyard::detail
