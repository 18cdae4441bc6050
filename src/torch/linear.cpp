// These are the operators of `grouped_linear`, and the views that it shares with `expert_mlp`.
#include "linear.h"

#include <torch/csrc/stable/ops.h>

#include "plans.h"

namespace tokenyard::binding {

ExpertLinear linear_of(Call& call, Name name, const LinearArguments& given, DType dtype,
                       bool allow_tf32) {
  ExpertLinear linear;
  if (given.is_offloaded()) {
    linear.cached = cached_weight(call, name, given.weight);
    linear.weight.dtype = dtype;
  } else if (given.is_packed()) {
    linear.packed = given.view(call, name);
    linear.weight = {nullptr, dtype, given.weight.size(1), given.shape()[2]};
  } else {
    linear = call.stacked(name, given.weight);
  }
  if (given.bias) linear.bias = call.floats("the bias", *given.bias);
  if (given.lora_a && given.lora_b) {
    linear.lora = {call.factor("a", *given.lora_a), call.factor("b", *given.lora_b),
                   static_cast<float>(given.lora_scale)};
  }
  linear.allow_tf32 = allow_tf32;
  return linear;
}

Plan plan_of(Call& call, const PlanArguments& given) {
  if (!given.rows || !given.sources || !given.offsets) return {};
  Plan view = plan_view(call, *given.rows, *given.sources);
  view.offsets = call.array("plan.offsets", *given.offsets);
  return view;
}

std::optional<Matrix> Gradients::make(const void* field, const OptionalTensor& like,
                                      bool transposed) {
  const auto found = std::ranges::find(fields_, field);
  if (found == fields_.end() || !like) return std::nullopt;
  const Tensor stored = transposed ? torch::stable::transpose(*like, 1, 2) : *like;
  const Output out = call_.empty(shape_of(stored), dtype_of(stored));
  tensors[found - fields_.begin()] =
      transposed ? torch::stable::transpose(out.tensor, 1, 2) : out.tensor;
  return out.matrix;
}

LinearGradients Gradients::of(const LinearArguments& given, const ExpertLinear& linear) {
  const auto factor = [&](const OptionalTensor& field) -> std::optional<Factor> {
    const std::optional<Matrix> all = make(&field, field);
    if (!all || !field) return std::nullopt;
    return Factor{all->data, all->dtype, field->size(1), all->cols};
  };
  std::optional<Matrix> weight = make(&given.weight, given.weight, linear.transposed);
  if (weight) weight->rows = linear.weight.rows;
  return {weight, kDense, make(&given.bias, given.bias), factor(given.lora_a),
          factor(given.lora_b)};
}

namespace {

struct LinearViews {
  Call call;
  Plan plan;
  ConstMatrix rows;
  ExpertLinear linear;
  Scratch scratch;

  explicit LinearViews(const GroupedLinearArguments& given)
      : call("grouped_linear", "rows", (check_linear(given, false), given.rows)),
        plan(plan_of(call, given.plan)),
        rows(call.floats("rows", given.rows)),
        linear(linear_of(call, "weight", given.linear, rows.dtype, given.allow_tf32)),
        scratch(call.scratch(grouped_linear_scratch_bytes(call.device(), rows.rows,
                                                          given.linear.weight.size(0), linear))) {}
};

std::tuple<Tensor> forward(GroupedLinearArguments& given) {
  const LinearViews own(given);
  const Output out =
      own.call.empty(std::array{own.rows.rows, given.linear.weight.size(1)}, dtype_of(given.rows));
  grouped_linear(own.call.device(), own.rows, own.plan, own.linear, out.matrix, own.scratch);
  return out.tensor;
}

std::tuple<std::vector<Tensor>> backward(GroupedLinearArguments& given, const Tensor& grad,
                                         const std::vector<int64_t>& wanted) {
  LinearViews own(given);
  Gradients made(own.call, given, wanted);
  grouped_linear_backward(own.call.device(), own.call.floats("grad", grad), own.rows, own.plan,
                          own.linear, made.of(given.rows), made.of(given.linear, own.linear),
                          own.scratch);
  return made.tensors;
}

std::tuple<> check(GroupedLinearArguments& given, bool autocasts) {
  check_linear(given, autocasts);
  return {};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  using Record = GroupedLinearArguments;
  define(library, {record_operator<forward, Record>("grouped_linear", ") -> Tensor"),
                   record_operator<backward, Record>("grouped_linear_backward",
                                                     ", Tensor grad, int[] wanted) -> Tensor[]"),
                   record_operator<check, Record>("check_linear", ", bool autocasts) -> ()")});
}

}  // namespace tokenyard::binding
