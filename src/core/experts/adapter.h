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
  Adapter(Arena& arena, const Gemms& gemms, const Linear& linear, bool is_backward,
          KOrder order = {})
      : gemms_(gemms), linear_(linear), rank_(padded_rank(linear)), order_(order) {
    if (rank_ == 0) return;
    const auto room = [&](int64_t rows) { return arena.matrix(linear.weight.dtype, rows, rank_); };
    const int64_t experts = gemms.tiles.num_experts;
    a_ = dense_factor(room(experts * linear.inputs()), rank_, linear.inputs(), linear.transposed);
    b_ = dense_factor(room(experts * linear.outputs()), linear.outputs(), rank_, linear.transposed);
    low_inputs = room(gemms.tiles.num_rows);
    if (!is_backward) return;
    low_grad_ = room(gemms.tiles.num_rows);
    gradient_ = room(experts * greater(linear.inputs(), linear.outputs()));
  }

  /// This converts the factors for the GEMMs, and must be called first.
  void prepare() const {
    if (!can_stand_for(linear_.lora.a, a_, order_)) copy_factor(linear_.lora.a, a_, order_);
    if (!can_stand_for(linear_.lora.b, b_)) copy_factor(linear_.lora.b, b_);
  }

  /// This adds the low-rank term to a product of the weight. `low` gets the projected rows.
  [[nodiscard]] GemmJob forward(GemmJob job, const Matrix& low) const {
    if (rank_ == 0) return job;
    project_inputs({job.rows, job.gathers}, low);
    job.low_rows = low, job.low_linear = as_weight(linear_.lora.b, b_);
    return job;
  }

  /// This adds it to a product of the adjoint, after `project_gradient`.
  [[nodiscard]] GemmJob backward(GemmJob job) const {
    if (rank_ == 0) return job;
    job.low_rows = low_grad_, job.low_linear = as_weight(linear_.lora.a, a_).adjoint();
    return job;
  }

  /// This writes low = scale * inputs a'.
  void project_inputs(const Operand& inputs, const Matrix& low) const {
    project(inputs, as_weight(linear_.lora.a, a_, order_), low);
  }

  /// This keeps scale * grad b, which `backward` and `gradient_of_a` need.
  void project_gradient(const Operand& grad) const {
    project(grad, as_weight(linear_.lora.b, b_).adjoint(), low_grad_);
  }

  void gradient_of_a(const Operand& inputs, const LinearGradients& out) const {
    if (out.lora_a) outer_product(inputs, low_grad_, transpose(*out.lora_a));
  }

  /// `low` is what `project_inputs` gave.
  void gradient_of_b(const Operand& grad, const ConstMatrix& low,
                     const LinearGradients& out) const {
    if (out.lora_b) outer_product(grad, low, *out.lora_b);
  }

  /// This is scratch for `forward` and `project_inputs`.
  Matrix low_inputs;

 private:
  static Factor dense_factor(const Matrix& memory, int64_t rows, int64_t cols, bool flips) {
    return {memory.data, memory.dtype, rows, cols, rows * cols, flips ? 1 : cols, flips ? rows : 1};
  }

  static ConstFactor readable(const Factor& of) {
    return {of.data, of.dtype, of.rows, of.cols, of.expert_stride, of.row_stride, of.col_stride};
  }

  /// This says whether `given` is laid out just as `wanted` is.
  static bool can_stand_for(const ConstFactor& given, const Factor& wanted, KOrder order = {}) {
    return given.dtype == wanted.dtype && given.rows == wanted.rows && given.cols == wanted.cols &&
           given.expert_stride == wanted.expert_stride && given.row_stride == wanted.row_stride &&
           given.col_stride == wanted.col_stride && order == KOrder{} &&
           reinterpret_cast<uintptr_t>(given.data) % 16 == 0;
  }

  /// This is the factor as a weight: in place if it is laid out like its `copy`, and else there.
  [[nodiscard]] Linear as_weight(const ConstFactor& given, const Factor& copy,
                                 KOrder order = {}) const {
    const ConstFactor used = can_stand_for(given, copy, order) ? given : readable(copy);
    const ConstFactor stored = linear_.transposed ? transpose(used) : used;
    return {.weight = {stored.data, stored.dtype, stored.rows, stored.cols},
            .expert_stride = stored.expert_stride,
            .transposed = linear_.transposed,
            .allows_tf32 = linear_.allows_tf32};
  }

  void copy_factor(const ConstFactor& in, const Factor& out, KOrder order = {}) const {
    if (out.rows * out.cols == 0) return;
    const bool flips = out.row_stride < out.col_stride;  // The kernels write along the rows.
    const CopyFactorJob job{gemms_.tiles.num_experts, flips ? transpose(in) : in,
                            flips ? transpose(out) : out, order};
    gemms_.launch("convert a LoRA's factor",
                  [&](const auto& on) { backend::copy_factor(on, job); });
  }

  void project(const Operand& in, const Linear& map, const Matrix& low) const {
    if (rank_ == 0) return;
    GemmJob job{Epilogue::kLinear, {}, in.rows, in.gathers, map, low};
    job.scale = linear_.lora.scale;
    gemms_.run("LoRA's projection", job);
  }

  /// This writes out = wide' low for each expert.
  void outer_product(const Operand& wide, const ConstMatrix& low, const Factor& out) const {
    if (rank_ == 0) return;
    const bool transposes = out.row_stride < out.col_stride;
    const Factor padded = dense_factor(gradient_, out.rows, rank_, transposes);
    const bool is_direct = can_stand_for(readable(out), padded);
    const Factor stored = transposes ? transpose(padded) : padded;
    gemms_.run("LoRA's gradient",
               {.epilogue = Epilogue::kWeightGradient,
                .rows = wide.rows,
                .gathers = true,
                .linear = {.allows_tf32 = linear_.allows_tf32},
                .out = {is_direct ? out.data : padded.data, padded.dtype, stored.rows, stored.cols},
                .right = low,
                .out_stride = padded.expert_stride,
                .transposes_out = transposes},
               {}, wide.gathers);
    if (!is_direct) copy_factor(readable(padded), out);
  }

  const Gemms& gemms_;
  const Linear& linear_;
  int64_t rank_;
  /// The weight's inputs come in this order, so the first factor's columns must too.
  KOrder order_;
  /// These have room for the factors in the weight's dtype and orientation.
  Factor a_;
  Factor b_;
  Matrix low_grad_;
  Matrix gradient_;
};

}  // namespace tokenyard::detail
