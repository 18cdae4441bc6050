#include "call.h"
#include "operators.h"
#include "tokenyard/detail/router_losses.h"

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

detail::RouterLogits router_of(Call& call, const Tensor& logits, const OptionalTensor& mask,
                               int64_t score) {
  return {call.floats("logits", logits), score_of(call, score),
          mask ? std::optional(call.matrix("mask", *mask)) : std::nullopt};
}

/// One tensor holds the experts' factors, and then the z-loss's.
template <class View>
detail::Losses<View> factors_in(const View& all) {
  const int64_t experts = all.cols - 1;
  return {{all.data, all.dtype, 1, experts},
          {detail::address_of(all, 0, experts), all.dtype, 1, 1}};
}

std::tuple<Tensor, Tensor, Tensor> router_losses_op(const Tensor& logits,
                                                    const OptionalTensor& mask, int64_t score,
                                                    const Tensor& demand) {
  Call call("router_losses", "logits", logits);
  const detail::RouterLogits router = router_of(call, logits, mask, score);
  const int32_t dtype = router.logits.dtype == DType::kFloat64 ? aoti_torch_dtype_float64()
                                                               : aoti_torch_dtype_float32();
  const Output balance = call.empty({}, dtype);
  const Output z = call.empty({}, dtype);
  const Output factors = call.empty(std::array{router.logits.cols + 1}, dtype);
  router_losses(call.device(), router, call.integers("demand", demand), {balance.matrix, z.matrix},
                factors_in(factors.matrix),
                call.scratch(detail::router_losses_scratch_bytes(router.logits)));
  return {balance.tensor, z.tensor, factors.tensor};
}

Tensor router_losses_backward_op(const Tensor& logits, const OptionalTensor& mask, int64_t score,
                                 const Tensor& factors, const Tensor& grad_balance,
                                 const Tensor& grad_z) {
  Call call("router_losses_backward", "logits", logits);
  const detail::RouterLogits router = router_of(call, logits, mask, score);
  call.expect_shape("factors", factors, std::array{router.logits.cols + 1},
                    "one per expert and one more makes");
  const Output out = call.empty(shape_of(logits), dtype_of(logits));
  router_losses_backward(call.device(), router,
                         {call.scalar("grad_balance", grad_balance), call.scalar("grad_z", grad_z)},
                         factors_in(call.floats("factors", factors)), out.matrix);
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
        boxed<route_backward_op>},
       {"router_losses",
        "(Tensor logits, Tensor? mask, int score, Tensor demand) -> (Tensor, Tensor, Tensor)",
        boxed<router_losses_op>},
       {"router_losses_backward",
        "(Tensor logits, Tensor? mask, int score, Tensor factors, Tensor grad_balance, "
        "Tensor grad_z) -> Tensor",
        boxed<router_losses_backward_op>}});
}

}  // namespace tokenyard::binding
