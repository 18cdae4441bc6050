// The pieces that python/tokenyard/_layer.py puts between PyTorch's GEMMs.
#include "tokenyard/detail/activate.h"

#include <array>
#include <tuple>

#include "activation.h"
#include "operators.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

std::optional<detail::RowBias> bias_of(Call& call, const OptionalTensor& bias,
                                       const OptionalTensor& experts) {
  if (!bias || !experts) return std::nullopt;
  return detail::RowBias{call.floats("the bias", *bias), call.array("the rows' experts", *experts)};
}

Tensor activate_rows(const Tensor& pre, const Tensor& plan_rows, const Tensor& sources,
                     const OptionalTensor& bias, const OptionalTensor& experts,
                     const std::optional<Activation>& activation) {
  Call call("expert_mlp", "the rows", pre);
  const ConstMatrix values = call.floats("the rows", pre);
  const bool is_gated = activation && activation->layout != Activation::Layout::kUngated;
  const Output out =
      call.empty(std::array{values.rows, values.cols / (is_gated ? 2 : 1)}, dtype_of(pre));
  detail::activate(call.device(), values, plan_view(call, plan_rows, sources), activation,
                   bias_of(call, bias, experts), out.matrix);
  return out.tensor;
}

Tensor activate_op(const Tensor& pre, const Tensor& plan_rows, const Tensor& sources,
                   const OptionalTensor& bias, const OptionalTensor& experts, int64_t kind,
                   int64_t layout, double alpha, double limit, double up_offset) {
  return activate_rows(pre, plan_rows, sources, bias, experts,
                       activation_of(kind, layout, alpha, limit, up_offset));
}

Tensor finish_rows_op(const Tensor& rows, const Tensor& plan_rows, const Tensor& sources,
                      const OptionalTensor& bias, const OptionalTensor& experts) {
  return activate_rows(rows, plan_rows, sources, bias, experts, std::nullopt);
}

/// The weights' gradient is at least float32, as a bias may add to it.
std::tuple<Tensor, Tensor, Tensor> activate_backward_op(
    const Tensor& grad, const Tensor& weights, const Tensor& pre, const Tensor& plan_rows,
    const Tensor& sources, const OptionalTensor& bias, const OptionalTensor& experts, int64_t kind,
    int64_t layout, double alpha, double limit, double up_offset) {
  Call call("expert_mlp", "the rows", pre);
  const ConstMatrix values = call.floats("the rows", pre);
  const ConstMatrix grads = call.floats("grad", grad);
  const ConstMatrix scales = call.floats("weights", weights);
  const Output grad_pre = call.empty(shape_of(pre), dtype_of(pre));
  const Output grad_weights = call.empty(shape_of(weights), wide_dtype(values.dtype));
  const Output scaled = call.empty(shape_of(grad), dtype_of(pre));
  detail::activate_backward(call.device(), grads, values, plan_view(call, plan_rows, sources),
                            scales, activation_of(kind, layout, alpha, limit, up_offset),
                            bias_of(call, bias, experts),
                            {grad_pre.matrix, grad_weights.matrix, scaled.matrix});
  return {grad_pre.tensor, grad_weights.tensor, scaled.tensor};
}

void zero_empty_experts_op(const Tensor& per_expert, const Tensor& offsets) {
  Call call("expert_mlp", "the weights' gradient", per_expert);
  const ConstMatrix view = call.floats("the weights' gradient", per_expert);
  if (view.rows * view.cols > 0 && view.data != per_expert.const_data_ptr())
    call.fail("the weights' gradient is not dense");
  detail::zero_empty_experts(
      call.device(), call.array("plan.offsets", offsets),
      {per_expert.mutable_data_ptr(), view.dtype, view.rows, view.cols, view.stride});
}

}  // namespace

#define TOKENYARD_ROWS "Tensor pre, Tensor plan_rows, Tensor sources, Tensor? bias, Tensor? experts"

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library, {{"activate", "(" TOKENYARD_ROWS ", " TOKENYARD_ACTIVATION ") -> Tensor",
                    boxed<activate_op>},
                   {"finish_rows", "(" TOKENYARD_ROWS ") -> Tensor", boxed<finish_rows_op>},
                   {"activate_backward",
                    "(Tensor grad, Tensor weights, " TOKENYARD_ROWS ", " TOKENYARD_ACTIVATION
                    ") -> (Tensor, Tensor, Tensor)",
                    boxed<activate_backward_op>},
                   {"zero_empty_experts", "(Tensor(a!) per_expert, Tensor offsets) -> ()",
                    boxed<zero_empty_experts_op>}});
}

}  // namespace tokenyard::binding
