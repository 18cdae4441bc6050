#include "tokenyard/route.h"

#include "core/backend.h"
#include "core/route/check_logits.h"

namespace tokenyard {
namespace {

using detail::Check;

/// This checks what both passes share.
detail::Weighing weighing_of(const Check& check, const ConstMatrix& logits, const ConstMatrix& ids,
                             const RouteOptions& options) {
  check_logits(check, logits, options.score);
  check.range("k", ids.cols, 1, detail::kMaxRouteChoices);
  check.shape("expert_ids", ids, logits.rows, ids.cols, "one row per token");
  return {options.score, options.renormalize, static_cast<float>(options.scale)};
}

void check_groups(const Check& check, int64_t num_experts, int64_t k, const RouteOptions& options) {
  const int64_t groups = check.range("groups", options.groups, 1, num_experts);
  if (num_experts % groups != 0)
    check.fail("groups is ", groups, ", which does not divide the ", num_experts, " experts");
  check.range("top_groups", options.top_groups, 1, groups);
  check.range("group_top", options.group_top, 1,
              groups > 1 ? num_experts / groups : detail::kMaxIndex);
  const int64_t available = num_experts / groups * options.top_groups;
  if (k > available && !options.expert_ids)
    check.fail("k is ", k, ", but only ", available, " experts are available",
               groups > 1 ? " in the top groups" : "");
}

}  // namespace

void route(const Device& device, ConstMatrix logits, Matrix weights, Matrix expert_ids,
           const RouteOptions& options) {
  constexpr Check check("route");
  const detail::Weighing weighing = weighing_of(check, logits, expert_ids, options);
  check_groups(check, logits.cols, expert_ids.cols, options);
  check.integers("expert_ids", expert_ids), check.floats("weights", weights);
  check.result("expert_ids", expert_ids, expert_ids.dtype, logits.rows, expert_ids.cols, "k a row");
  check.result("weights", weights, weights.dtype, logits.rows, expert_ids.cols, "like expert_ids");
  check.apart("weights", weights, "logits", logits);
  if (options.bias) check.floats("bias", *options.bias, 1, logits.cols, "one value per expert");
  if (options.expert_ids)
    check.integers("the given expert_ids", *options.expert_ids, logits.rows, expert_ids.cols,
                   "k per token");
  if (logits.rows == 0) return;
  const detail::RouteJob job{logits,
                             options.bias.value_or(ConstMatrix()),
                             options.expert_ids.value_or(ConstMatrix()),
                             weights,
                             expert_ids,
                             weighing,
                             static_cast<int32_t>(options.groups),
                             static_cast<int32_t>(logits.cols / options.groups),
                             static_cast<int32_t>(options.top_groups),
                             static_cast<int32_t>(options.group_top)};
  std::visit([&](const auto& on) { detail::backend::route(on, job); }, device);
}

void route_backward(const Device& device, ConstMatrix grad_weights, ConstMatrix logits,
                    ConstMatrix expert_ids, Matrix grad_logits, const RouteOptions& options) {
  constexpr Check check("route_backward");
  const detail::Weighing weighing = weighing_of(check, logits, expert_ids, options);
  check.integers("expert_ids", expert_ids);
  check.dtype("grad_weights", grad_weights, DType::kFloat32);
  check.shape("grad_weights", grad_weights, logits.rows, expert_ids.cols, "like expert_ids");
  check.result("grad_logits", grad_logits, logits.dtype, logits.rows, logits.cols, "like logits");
  check.apart("grad_logits", grad_logits, "logits", logits);
  if (logits.rows == 0) return;
  const detail::RouteBackwardJob job{grad_weights, logits, expert_ids, grad_logits, weighing};
  std::visit([&](const auto& on) { detail::backend::route_backward(on, job); }, device);
}

}  // namespace tokenyard
