// The passes that python/tokenyard/_experts/grouped_mm.py puts around PyTorch's GEMMs.
#include "tokenyard/detail/activate.h"

#include <array>
#include <tuple>

#include "activation.h"
#include "operators.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

Tensor activate_op(const Tensor& pre, const Tensor& weights, const Tensor& plan_rows,
                   const Tensor& sources, int64_t kind, int64_t layout, double alpha, double limit,
                   double up_offset) {
  Call call("expert_mlp", "the rows", pre);
  const ConstMatrix values = call.floats("the rows", pre);
  const Activation activation = activation_of(kind, layout, alpha, limit, up_offset);
  const int64_t width = values.cols / (activation.layout == Activation::Layout::kUngated ? 1 : 2);
  const Output out = call.empty(std::array{values.rows, width}, dtype_of(pre));
  detail::activate(call.device(), values, plan_view(call, plan_rows, sources),
                   call.floats("weights", weights), activation, out.matrix);
  return out.tensor;
}

std::tuple<Tensor, Tensor> activate_backward_op(const Tensor& grad, const Tensor& pre,
                                                const Tensor& weights, const Tensor& plan_rows,
                                                const Tensor& sources, int64_t kind, int64_t layout,
                                                double alpha, double limit, double up_offset) {
  Call call("expert_mlp", "the rows", pre);
  const ConstMatrix values = call.floats("the rows", pre);
  const ConstMatrix scales = call.floats("weights", weights);
  const Output grad_pre = call.empty(shape_of(pre), dtype_of(pre));
  const Output grad_weights = call.empty(shape_of(weights), dtype_of(weights));
  detail::activate_backward(
      call.device(), call.floats("grad", grad), values, plan_view(call, plan_rows, sources), scales,
      activation_of(kind, layout, alpha, limit, up_offset), grad_pre.matrix, grad_weights.matrix);
  return {grad_pre.tensor, grad_weights.tensor};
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

#define TOKENYARD_ROWS \
  "Tensor pre, Tensor weights, Tensor plan_rows, Tensor sources, " TOKENYARD_ACTIVATION

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library, {{"activate", "(" TOKENYARD_ROWS ") -> Tensor", boxed<activate_op>},
                   {"activate_backward", "(Tensor grad, " TOKENYARD_ROWS ") -> (Tensor, Tensor)",
                    boxed<activate_backward_op>},
                   {"zero_empty_experts", "(Tensor(a!) per_expert, Tensor offsets) -> ()",
                    boxed<zero_empty_experts_op>}});
}

}  // namespace tokenyard::binding
