#include <array>

#include "activation.h"
#include "operators.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

ExpertLinear linear_of(Call& call, Name name, const Tensor& weight, Name bias_name,
                       const OptionalTensor& bias) {
  ExpertLinear linear = call.stacked(name, weight);
  if (bias) {
    call.expect_dimensions(bias_name, *bias, 2);
    linear.bias = call.floats(bias_name, *bias);
  }
  return linear;
}

Tensor decode_op(const Tensor& x, const Tensor& expert_ids, const Tensor& weights,
                 const Tensor& w_up, const Tensor& w_down, const OptionalTensor& b_up,
                 const OptionalTensor& b_down, const OptionalTensor& add, int64_t kind,
                 int64_t layout, double alpha, double limit, double up_offset) {
  Call call("expert_mlp", "x", x);
  const ConstMatrix tokens = call.floats("x", x);
  const ConstMatrix ids = call.integers("routing", expert_ids);
  expect_tokens(call, "x", x, expert_ids);
  const ConstMatrix scales = call.floats("weights", weights);
  call.expect_shape("weights", weights, shape_of(expert_ids), "routing has");
  Experts experts{0, linear_of(call, "w_up", w_up, "b_up", b_up),
                  linear_of(call, "w_down", w_down, "b_down", b_down),
                  activation_of(kind, layout, alpha, limit, up_offset)};
  experts.count = w_up.size(0);
  if (w_down.size(0) != experts.count)
    call.fail("w_down has shape ", shape_of(w_down), ", but w_up has ", experts.count, " experts");
  if (add) call.expect_shape("add", *add, shape_of(x), "x has");
  const auto addend = add ? std::optional(call.floats("add", *add)) : std::nullopt;
  const Scratch scratch =
      call.scratch(decode_scratch_bytes(call.device(), ids.rows, ids.cols, experts));
  const Output out = call.empty(shape_of(x), dtype_of(x));
  decode(call.device(), tokens, ids, scales, experts, out.matrix, scratch, addend);
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library,
         {{"decode",
           "(Tensor x, Tensor expert_ids, Tensor weights, Tensor w_up, Tensor w_down, Tensor? "
           "b_up, Tensor? b_down, Tensor? add, " TOKENYARD_ACTIVATION ") -> Tensor",
           boxed<decode_op>}});
}

}  // namespace tokenyard::binding
