#include "call.h"
#include "operators.h"

namespace tokenyard::binding {
namespace {

Score score_of(const Call& call, int64_t score) {
  if (score < 0 || score > static_cast<int64_t>(Score::kSqrtSoftplus))
    call.fail("score has the unknown value ", score);
  return static_cast<Score>(score);
}

std::tuple<Tensor, Tensor> route_op(const Tensor& logits, int64_t k, int64_t score,
                                    bool renormalize, double scale, const OptionalTensor& bias,
                                    int64_t groups, int64_t top_groups, int64_t group_top,
                                    const OptionalTensor& expert_ids, ScalarType weight_dtype,
                                    ScalarType id_dtype) {
  Call call("route", "logits", logits);
  const ConstMatrix values = call.floats("logits", logits);
  if (k < 1) call.fail("k is ", k, ", but must be at least 1");
  const std::vector<int64_t> shape = with_last(shape_of(logits), k);
  RouteOptions options{.score = score_of(call, score),
                       .renormalize = renormalize,
                       .groups = groups,
                       .top_groups = top_groups,
                       .group_top = group_top,
                       .scale = scale};
  if (bias) {
    call.expect_shape("bias", *bias, std::array{values.cols}, "one value per expert makes");
    options.bias = call.floats("bias", *bias);
  }
  if (expert_ids) {
    call.expect_shape("expert_ids", *expert_ids, shape, "k per token makes");
    options.expert_ids = call.integers("expert_ids", *expert_ids);
  }
  const Output weights = call.empty(shape, dtype_of(weight_dtype));
  const Output ids = call.empty(shape, dtype_of(id_dtype));
  route(call.device(), values, weights.matrix, ids.matrix, options);
  return {weights.tensor, ids.tensor};
}

Tensor route_backward_op(const Tensor& grad, const Tensor& logits, const Tensor& expert_ids,
                         int64_t score, bool renormalize, double scale) {
  Call call("route_backward", "logits", logits);
  const ConstMatrix values = call.floats("logits", logits);
  const Output out = call.empty(shape_of(logits), dtype_of(logits));
  route_backward(call.device(), call.floats("grad", grad), values,
                 call.integers("expert_ids", expert_ids), out.matrix,
                 {.score = score_of(call, score), .renormalize = renormalize, .scale = scale});
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(
      library,
      {{"route",
        "(Tensor logits, SymInt k, int score, bool renormalize, float scale, Tensor? bias, SymInt "
        "groups, SymInt top_groups, SymInt group_top, Tensor? expert_ids, ScalarType weight_dtype, "
        "ScalarType id_dtype) -> (Tensor, Tensor)",
        boxed<route_op>},
       {"route_backward",
        "(Tensor grad, Tensor logits, Tensor expert_ids, int score, bool renormalize, float scale) "
        "-> Tensor",
        boxed<route_backward_op>}});
}

}  // namespace tokenyard::binding
