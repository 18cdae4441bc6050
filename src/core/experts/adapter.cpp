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

Linear Adapter::Own::linear(bool transposed) const {
  const ConstFactor used = can_stand_for(given, copy) ? given : readable(copy);
  const ConstFactor stored = transposed ? transpose(used) : used;
  return {
      {stored.data, stored.dtype, stored.rows, stored.cols}, stored.expert_stride, transposed, {}};
}

Adapter::Adapter(Arena& arena, const ExpertLinear& linear, int32_t num_experts, int64_t num_rows,
                 bool is_backward)
    : rank_(padded_rank(linear.lora)),
      num_experts_(num_experts),
      transposed_(linear.transposed),
      allows_tf32_(linear.allow_tf32) {
  if (!linear.lora || rank_ == 0) return;
  const DType dtype = linear.weight.dtype;
  const int64_t inputs = linear.lora->a.cols;
  const int64_t outputs = linear.lora->b.rows;
  const auto room = [&](int64_t size) { return arena.matrix(dtype, num_experts * size, rank_); };
  scale_ = linear.lora->scale;
  a_ = {linear.lora->a, dense_factor(room(inputs), rank_, inputs, transposed_)};
  b_ = {linear.lora->b, dense_factor(room(outputs), outputs, rank_, transposed_)};
  low_inputs = arena.matrix(dtype, num_rows, rank_);
  if (!is_backward) return;
  low_grad_ = arena.matrix(dtype, num_rows, rank_);
  sums_ = room(greater(inputs, outputs));
}

void Adapter::prepare(const Passes& run) const {
  if (rank_ == 0) return;
  for (const Own* own : {&a_, &b_}) {
    if (!can_stand_for(own->given, own->copy))
      run.copy_factor({num_experts_, own->given, own->copy});
  }
}

void Adapter::project(const Passes& run, const Operand& in, const Linear& map,
                      const Matrix& low) const {
  if (rank_ == 0) return;
  run.gemm({.epilogue = Epilogue::kLinear,
            .rows = in.rows,
            .gathers = in.gathers,
            .linear = map,
            .allows_tf32 = allows_tf32_,
            .out = low,
            .scale = scale_});
}

void Adapter::take_inputs(const Passes& run, const Operand& inputs, const Matrix& low) const {
  project(run, inputs, a_.linear(transposed_), low);
}

void Adapter::take_gradient(const Passes& run, const Operand& grad) const {
  project(run, grad, b_.linear(transposed_).adjoint(), low_grad_);
}

GemmJob Adapter::forward(const Passes& run, GemmJob job, const Matrix& low) const {
  if (rank_ == 0) return job;
  take_inputs(run, {job.rows, job.gathers}, low);
  job.low_rows = low;
  job.low_linear = b_.linear(transposed_);
  return job;
}

GemmJob Adapter::backward(GemmJob job) const {
  if (rank_ == 0) return job;
  job.low_rows = low_grad_;
  job.low_linear = a_.linear(transposed_).adjoint();
  return job;
}

void Adapter::outer_sums(const Passes& run, const Operand& wide, const ConstMatrix& low,
                         const Factor& out) const {
  if (rank_ == 0) return;
  const bool transposes = out.row_stride < out.col_stride;
  const Factor sums = dense_factor(sums_, out.rows, rank_, transposes);
  const bool is_direct = can_stand_for(out, sums);
  const Factor stored = transposes ? transpose(sums) : sums;
  run.gemm({.epilogue = Epilogue::kWeightGradient,
            .rows = wide.rows,
            .gathers = true,
            .allows_tf32 = allows_tf32_,
            .out = {is_direct ? out.data : sums.data, sums.dtype, stored.rows, stored.cols},
            .right = low,
            .out_stride = sums.expert_stride,
            .transposes_out = transposes},
           wide.gathers);
  if (!is_direct) run.copy_factor({num_experts_, readable(sums), out});
}

void Adapter::gradient_of_a(const Passes& run, const Operand& inputs,
                            const LinearGradients& out) const {
  if (out.lora_a) outer_sums(run, inputs, low_grad_, transpose(*out.lora_a));
}

void Adapter::gradient_of_b(const Passes& run, const Operand& grad, const ConstMatrix& low,
                            const LinearGradients& out) const {
  if (out.lora_b) outer_sums(run, grad, low, *out.lora_b);
}

}  // namespace tokenyard::detail
