// python/tokenyard/_experts/grouped_mm.py puts these passes around PyTorch's GEMMs.
#include "tokenyard/detail/activate.h"

#include "arguments.h"
#include "operators.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

struct ActivateArguments {
  Tensor pre;
  Tensor weights;
  Tensor plan_rows;
  Tensor sources;
  ActivationArguments activation;

  void visit(auto&& field) {
    field("pre", pre), field("weights", weights), field("plan_rows", plan_rows),
        field("sources", sources);
    activation.visit(field);
  }
};

std::tuple<Tensor> activate_op(ActivateArguments& given) {
  Call call("expert_mlp", "the rows", given.pre);
  const ConstMatrix pre = call.floats("the rows", given.pre);
  const Activation activation = given.activation.view();
  const int64_t width = pre.cols / (activation.layout == Activation::Layout::kUngated ? 1 : 2);
  const Output out = call.empty(std::array{pre.rows, width}, dtype_of(given.pre));
  detail::activate(call.device(), pre, plan_view(call, given.plan_rows, given.sources),
                   call.floats("weights", given.weights), activation, out.matrix);
  return out.tensor;
}

std::tuple<Tensor, Tensor> activate_backward_op(ActivateArguments& given, const Tensor& grad) {
  Call call("expert_mlp", "the rows", given.pre);
  const ConstMatrix pre = call.floats("the rows", given.pre);
  const ConstMatrix weights = call.floats("weights", given.weights);
  const Output grad_pre = call.empty(shape_of(given.pre), dtype_of(given.pre));
  const Output grad_weights = call.empty(shape_of(given.weights), dtype_of(given.weights));
  detail::activate_backward(call.device(), call.floats("grad", grad), pre,
                            plan_view(call, given.plan_rows, given.sources), weights,
                            given.activation.view(), grad_pre.matrix, grad_weights.matrix);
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

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library, {record_operator<activate_op, ActivateArguments>("activate", ") -> Tensor"),
                   record_operator<activate_backward_op, ActivateArguments>(
                       "activate_backward", ", Tensor grad) -> (Tensor, Tensor)"),
                   {"zero_empty_experts", "(Tensor(a!) per_expert, Tensor offsets) -> ()",
                    boxed<zero_empty_experts_op>}});
}

}  // namespace tokenyard::binding
