#include "tokenyard/detail/activate.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard::detail {
namespace {

constexpr Check kCheck("expert_mlp");

ActivateJob job_of(const ConstMatrix& pre, const Plan& plan, const ConstMatrix& weights,
                   const Activation& activation) {
  const RowMap row_map = kCheck.row_map(plan);
  kCheck.floats("the pre-activation", pre, row_map.num_rows, pre.cols, "one per row of the plan");
  kCheck.floats("weights", weights, plan.num_tokens, plan.k, "one per slot");
  return {pre, weights, row_map, activation,
          kCheck.range("the expert width", kCheck.width(activation, pre.cols), 1)};
}

}  // namespace

void activate(const Device& device, ConstMatrix pre, const Plan& plan, ConstMatrix weights,
              const Activation& activation, Matrix out) {
  ActivateJob job = job_of(pre, plan, weights, activation);
  job.out = kCheck.result("out", out, pre.dtype, pre.rows, job.width, "one per gate");
  std::visit([&](const auto& on) { backend::activate(on, job); }, device);
}

void activate_backward(const Device& device, ConstMatrix grad, ConstMatrix pre, const Plan& plan,
                       ConstMatrix weights, const Activation& activation, Matrix grad_pre,
                       Matrix grad_weights) {
  ActivateJob job = job_of(pre, plan, weights, activation);
  kCheck.dtype("grad", grad, pre.dtype);
  kCheck.shape("grad", grad, pre.rows, job.width, "like the activation");
  job.grad = grad;
  job.grad_pre = kCheck.result("grad_pre", grad_pre, pre.dtype, pre.rows, pre.cols, "like pre");
  job.grad_weights = kCheck.result("grad_weights", grad_weights, weights.dtype, weights.rows,
                                   weights.cols, "one per slot");
  std::visit([&](const auto& on) { backend::activate_backward(on, job); }, device);
}

void zero_empty_experts(const Device& device, std::span<const int32_t> offsets, Matrix per_expert) {
  kCheck.output("the weights' gradient", per_expert);
  kCheck.floats("the weights' gradient", per_expert);
  kCheck.array("plan.offsets", offsets, per_expert.rows + 1);
  if (per_expert.rows * per_expert.cols == 0) return;
  std::visit([&](const auto& on) { backend::zero_empty_experts(on, offsets.data(), per_expert); },
             device);
}

}  // namespace tokenyard::detail
