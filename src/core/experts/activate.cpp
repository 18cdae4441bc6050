#include "tokenyard/detail/activate.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard::detail {
namespace {

constexpr Check kCheck("expert_mlp");

void check_like(Check::Name name, const Matrix& out, DType dtype, int64_t rows, int64_t cols) {
  kCheck.output(name, out);
  kCheck.dtype(name, out, dtype);
  kCheck.shape(name, out, rows, cols, "to match the pre-activation");
}

ActivateJob job_of(const ConstMatrix& pre, const Plan& plan, const std::optional<Activation>& given,
                   const std::optional<RowBias>& bias, const Matrix& out) {
  const Routes routes = kCheck.routes(plan);
  kCheck.floats("the pre-activation", pre);
  const Activation activation = given.value_or(kNoActivation);
  const int64_t width = given ? kCheck.width(activation, pre.cols) : pre.cols;
  kCheck.shape("the pre-activation", pre, routes.num_rows, pre.cols, "one per row of the plan");
  check_like("the activation", out, pre.dtype, pre.rows, width);
  if (!bias) return {pre, {}, nullptr, routes, activation, out};
  kCheck.dtype("the bias", bias->values, pre.dtype);
  kCheck.shape("the bias", bias->values, kCheck.range("num_experts", bias->values.rows), pre.cols,
               "one per column");
  kCheck.array("the rows' experts", bias->experts, pre.rows);
  return {pre, bias->values, bias->experts.data(), routes, activation, out};
}

}  // namespace

void activate(const Device& device, ConstMatrix pre, const Plan& plan,
              const std::optional<Activation>& activation, const std::optional<RowBias>& bias,
              Matrix out) {
  const ActivateJob job = job_of(pre, plan, activation, bias, out);
  if (out.rows * out.cols == 0) return;
  std::visit([&](const auto& on) { backend::activate(on, job); }, device);
}

void activate_backward(const Device& device, ConstMatrix grad, ConstMatrix pre, const Plan& plan,
                       ConstMatrix weights, const Activation& activation,
                       const std::optional<RowBias>& bias, const ActivationGradients& out) {
  ActivateJob job = job_of(pre, plan, activation, bias, out.scaled);
  kCheck.range("the expert width", out.scaled.cols, 1);
  kCheck.dtype("grad", grad, pre.dtype);
  kCheck.shape("grad", grad, pre.rows, out.scaled.cols, "like the activation");
  check_like("its gradient", out.pre, pre.dtype, pre.rows, pre.cols);
  kCheck.floats("weights", weights);
  kCheck.shape("weights", weights, plan.num_tokens, plan.k, "one per slot");
  kCheck.floats("their gradient", out.weights);
  check_like("their gradient", out.weights, out.weights.dtype, plan.num_tokens, plan.k);
  job.grad = grad;
  job.weights = weights;
  job.grad_pre = out.pre;
  job.grad_weights = out.weights;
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
