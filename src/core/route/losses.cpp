#include "core/route/losses.h"

#include "core/backend.h"
#include "core/route/check_logits.h"

namespace tokenyard::detail {
namespace {

struct Terms : Losses<Matrix> {
  Terms(Arena& arena, const ConstMatrix& logits)
      : Losses{arena.matrix(sum_dtype(logits.dtype), logits.rows, 1),
               arena.matrix(sum_dtype(logits.dtype), logits.rows, 1)} {}
};

RoutedTokens checked_tokens(const Check& check, const RouterLogits& router) {
  const ConstMatrix& logits = router.logits;
  check_logits(check, logits, router.score);
  if (router.mask) {
    check.dtype("mask", *router.mask, DType::kByte);
    check.shape("mask", *router.mask, logits.rows, 1, "one value per token");
  }
  return {logits, router.score, router.mask.value_or(ConstMatrix())};
}

template <class View>
void check_pair(const Check& check, Check::Name name, const Losses<View>& pair, DType logits,
                int64_t balance_cols) {
  check.dtype(name, pair.balance, sum_dtype(logits));
  check.shape(name, pair.balance, 1, balance_cols, "that of the balance loss");
  check.dtype(name, pair.z, sum_dtype(logits));
  check.shape(name, pair.z, 1, 1, "that of the z-loss");
}

}  // namespace

size_t router_losses_scratch_bytes(const ConstMatrix& logits) {
  return layout_bytes<Terms>(logits);
}

void router_losses(const Device& device, const RouterLogits& router, ConstMatrix demand,
                   const Losses<Matrix>& out, const Losses<Matrix>& factors, Scratch scratch) {
  constexpr Check check("router_losses");
  const RoutedTokens tokens = checked_tokens(check, router);
  check.dtype("demand", demand, DType::kInt32);
  check.shape("demand", demand, 1, tokens.logits.cols, "one count per expert");
  check_pair(check, "out", out, tokens.logits.dtype, 1);
  check_pair(check, "factors", factors, tokens.logits.dtype, tokens.logits.cols);
  Arena arena = check.scratch(scratch, router_losses_scratch_bytes(tokens.logits));
  const Terms terms(arena, tokens.logits);
  const RouterLossesJob job{tokens, row_of<int32_t>(demand, 0), terms, out, factors};
  std::visit([&](const auto& on) { backend::router_losses(on, job); }, device);
}

void router_losses_backward(const Device& device, const RouterLogits& router,
                            const Losses<ConstMatrix>& grads, const Losses<ConstMatrix>& factors,
                            Matrix grad_logits) {
  constexpr Check check("router_losses_backward");
  const RoutedTokens tokens = checked_tokens(check, router);
  const ConstMatrix& logits = tokens.logits;
  check_pair(check, "grads", grads, logits.dtype, 1);
  check_pair(check, "factors", factors, logits.dtype, logits.cols);
  check.result("grad_logits", grad_logits, logits.dtype, logits.rows, logits.cols, "like logits");
  if (logits.rows == 0) return;
  const RouterLossesBackwardJob job{tokens, grads, factors, grad_logits};
  std::visit([&](const auto& on) { backend::router_losses_backward(on, job); }, device);
}

}  // namespace tokenyard::detail
