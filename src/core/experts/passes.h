// Runs the steps of a layer on a device, and leaves out those with nothing to write.
#pragma once

#include <variant>

#include "core/backend.h"
#include "core/gemm/choice.h"
#include "tokenyard/experts.h"

namespace tokenyard::detail {

class Passes {
 public:
  /// Makes the schedule that all later steps follow.
  Passes(const Device& device, const ScheduleJob& job, const Unpacking& unpacking = {})
      : device_(device), schedule_(job.out), unpacking_(unpacking) {
    std::visit([&](const auto& on) { backend::schedule(on, job); }, device_);
  }

  /// Without `by_token`, a gather reads each row itself, and leaves padding out.
  void gemm(GemmJob job, bool by_token = true) const {
    job.schedule = schedule_;
    if (!by_token) job.schedule.tokens = schedule_.own_rows;
    const bool is_for_weights = job.epilogue == Epilogue::kWeightGradient;
    if (job.width() == 0 || (is_for_weights ? job.rows.cols : schedule_.num_rows) == 0) return;
    const Packed& packed = job.linear.packed;
    if (unpacking_.room(packed) == 0 || job.skips_product ||
        !can_unpack(job.linear, schedule_.num_experts))
      return std::visit([&](const auto& on) { backend::gemm(on, job); }, device_);
    unpacking_.for_each_batch(packed, job.schedule, [&](const UnpackJob& batch) {
      backend::unpack(std::get<Cuda>(device_), batch);
      backend::gemm(std::get<Cuda>(device_), batch.narrowed(job));
    });
  }

  /// The gradient of `linear`'s weight, from its `gathered` side and the other.
  void weight_gradient(const ExpertLinear& linear, const LinearGradients& out,
                       const ConstMatrix& gathered, bool gathers_inputs,
                       const ConstMatrix& other) const {
    if (!out.weight) return;
    gemm({.epilogue = Epilogue::kWeightGradient,
          .rows = gathered,
          .gathers = true,
          .allows_tf32 = linear.allow_tf32,
          .out = *out.weight,
          .right = other,
          .out_stride = out.expert_stride,
          .transposes_out = gathers_inputs != linear.transposed});
  }

  void bias_gradient(const LinearGradients& out, const ConstMatrix& grad, bool gathers,
                     bool is_weighted, const Matrix& tile_sums) const {
    if (!out.bias || grad.cols == 0) return;
    const SegmentSumsJob job{schedule_, grad, gathers, is_weighted, tile_sums, *out.bias};
    std::visit([&](const auto& on) { backend::segment_sums(on, job); }, device_);
  }

  void copy_factor(CopyFactorJob job) const {
    if (job.out.rows * job.out.cols == 0) return;
    if (job.out.row_stride < job.out.col_stride)  // kernels write along the rows
      job = {job.num_experts, transpose(job.in), transpose(job.out)};
    std::visit([&](const auto& on) { backend::copy_factor(on, job); }, device_);
  }

  void reduce(const ReduceJob& job, const Routes& routes) const {
    if (job.out.rows * job.out.cols == 0) return;
    std::visit([&](const auto& on) { backend::reduce(on, job, routes); }, device_);
  }

 private:
  const Device& device_;
  Schedule schedule_;
  Unpacking unpacking_;
};

}  // namespace tokenyard::detail
