#include "core/experts/adapter.h"

namespace tokenyard::detail {
namespace {

Factor dense_factor(const Matrix& memory, int64_t rows, int64_t cols, bool transposed) {
  return {memory.data,           memory.dtype,         rows, cols, rows * cols,
          transposed ? 1 : cols, transposed ? rows : 1};
}

ConstFactor readable(const Factor& of) {
  return {of.data, of.dtype, of.rows, of.cols, of.expert_stride, of.row_stride, of.col_stride};
}

/// Whether `given` is laid out just as `wanted` is.
template <class Void>
bool can_stand_for(const FactorView<Void>& given, const Factor& wanted) {
  return given.dtype == wanted.dtype && given.rows == wanted.rows && given.cols == wanted.cols &&
         given.expert_stride == wanted.expert_stride && given.row_stride == wanted.row_stride &&
         given.col_stride == wanted.col_stride && reinterpret_cast<uintptr_t>(given.data) % 16 == 0;
}

}  // namespace

Adapter::Adapter(Arena& arena, const Gemms& gemms, const Linear& linear, bool is_backward)
    : gemms_(gemms), linear_(linear), rank_(padded_rank(linear)) {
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

Linear Adapter::as_weight(const ConstFactor& given, const Factor& copy) const {
  const ConstFactor used = can_stand_for(given, copy) ? given : readable(copy);
  const ConstFactor stored = linear_.transposed ? transpose(used) : used;
  return {.weight = {stored.data, stored.dtype, stored.rows, stored.cols},
          .expert_stride = stored.expert_stride,
          .transposed = linear_.transposed,
          .allows_tf32 = linear_.allows_tf32};
}

void Adapter::copy_factor(const ConstFactor& in, const Factor& out) const {
  if (out.rows * out.cols == 0) return;
  const bool flips = out.row_stride < out.col_stride;  // The kernels write along the rows.
  const CopyFactorJob job{gemms_.tiles.num_experts, flips ? transpose(in) : in,
                          flips ? transpose(out) : out};
  gemms_.launch("convert a LoRA's factor", [&](const auto& on) { backend::copy_factor(on, job); });
}

void Adapter::prepare() const {
  if (!can_stand_for(linear_.lora.a, a_)) copy_factor(linear_.lora.a, a_);
  if (!can_stand_for(linear_.lora.b, b_)) copy_factor(linear_.lora.b, b_);
}

void Adapter::project(const Operand& in, const Linear& map, const Matrix& low) const {
  if (rank_ == 0) return;
  gemms_.run("LoRA's projection", {.epilogue = Epilogue::kLinear,
                                   .rows = in.rows,
                                   .gathers = in.gathers,
                                   .linear = map,
                                   .out = low,
                                   .scale = linear_.lora.scale});
}

void Adapter::project_inputs(const Operand& inputs, const Matrix& low) const {
  project(inputs, as_weight(linear_.lora.a, a_), low);
}

void Adapter::project_gradient(const Operand& grad) const {
  project(grad, as_weight(linear_.lora.b, b_).adjoint(), low_grad_);
}

GemmJob Adapter::forward(GemmJob job, const Matrix& low) const {
  if (rank_ == 0) return job;
  project_inputs({job.rows, job.gathers}, low);
  job.low_rows = low;
  job.low_linear = as_weight(linear_.lora.b, b_);
  return job;
}

GemmJob Adapter::backward(GemmJob job) const {
  if (rank_ == 0) return job;
  job.low_rows = low_grad_;
  job.low_linear = as_weight(linear_.lora.a, a_).adjoint();
  return job;
}

void Adapter::outer_product(const Operand& wide, const ConstMatrix& low, const Factor& out) const {
  if (rank_ == 0) return;
  const bool transposes = out.row_stride < out.col_stride;
  const Factor padded = dense_factor(gradient_, out.rows, rank_, transposes);
  const bool is_direct = can_stand_for(out, padded);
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

void Adapter::gradient_of_a(const Operand& inputs, const LinearGradients& out) const {
  if (out.lora_a) outer_product(inputs, low_grad_, transpose(*out.lora_a));
}

void Adapter::gradient_of_b(const Operand& grad, const ConstMatrix& low,
                            const LinearGradients& out) const {
  if (out.lora_b) outer_product(grad, low, *out.lora_b);
}

}  // namespace tokenyard::detail
