#include "core/experts/checks.h"
#include "core/experts/passes.h"

namespace tokenyard {
namespace {

using detail::Arena;
using detail::CheckedExperts;
using detail::Epilogue;
using detail::Schedule;
constexpr detail::Check kCheck("expert_mlp");

struct ForwardLayout {
  Matrix activated;
  Matrix results;
  Schedule schedule;

  ForwardLayout(Arena& arena, int64_t num_rows, const CheckedExperts& experts)
      : activated(arena.matrix(experts.dtype(), num_rows, experts.width())),
        results(arena.matrix(experts.dtype(), num_rows, experts.hidden())),
        schedule(arena, num_rows, experts.count, experts.dtype()) {}
};

struct BackwardLayout {
  Matrix grad_pre;
  /// These two share memory, as the first is used up before the second is made.
  Matrix weighted;
  Matrix grad_rows;
  Matrix dots;
  Schedule schedule;
  Matrix tile_sums;

  BackwardLayout(Arena& arena, int64_t num_rows, const CheckedExperts& experts) {
    const DType dtype = experts.dtype();
    const DType wide = detail::sum_dtype(dtype);
    grad_pre = arena.matrix(dtype, num_rows, experts.up.outputs());
    void* shared =
        arena.matrix(dtype, num_rows, detail::greater(experts.width(), experts.hidden())).data;
    weighted = {shared, dtype, num_rows, experts.width()};
    grad_rows = {shared, dtype, num_rows, experts.hidden()};
    dots = arena.matrix(wide, num_rows, detail::ceil_div(experts.width(), detail::kDotColumns));
    schedule = {arena, num_rows, experts.count, dtype};
    tile_sums = arena.matrix(wide, schedule.most_tiles,
                             detail::greater(experts.up.outputs(), experts.hidden()));
  }
};

template <class Layout>
size_t scratch_bytes(int64_t num_rows, const CheckedExperts& experts) {
  return detail::layout_bytes<Layout>(
      detail::checked_rows(kCheck, num_rows, experts.count, experts.up), experts);
}

CheckedExperts in_own_dtype(const Experts& experts) {
  return {kCheck, experts, experts.up.weight.dtype};
}

size_t saved_bytes(int64_t num_rows, const CheckedExperts& experts) {
  return detail::checked_rows(kCheck, num_rows, experts.count, experts.up) * experts.up.outputs() *
         detail::size_of(experts.dtype());
}

/// What is saved is the pre-activation.
Matrix checked_saved(std::span<const std::byte> saved, int64_t num_rows,
                     const CheckedExperts& experts) {
  kCheck.buffer("saved", saved, saved_bytes(num_rows, experts));
  return {const_cast<std::byte*>(saved.data()), experts.dtype(), num_rows, experts.up.outputs()};
}

}  // namespace

size_t expert_mlp_scratch_bytes(const Device&, int64_t num_rows, const Experts& experts) {
  return scratch_bytes<ForwardLayout>(num_rows, in_own_dtype(experts));
}

size_t expert_mlp_saved_bytes(int64_t num_rows, const Experts& experts) {
  return saved_bytes(num_rows, in_own_dtype(experts));
}

size_t expert_mlp_backward_scratch_bytes(const Device&, int64_t num_rows, const Experts& experts) {
  return scratch_bytes<BackwardLayout>(num_rows, in_own_dtype(experts));
}

void expert_mlp(const Device& device, ConstMatrix x, const Plan& plan, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                const ExpertMlpOptions& options) {
  kCheck.floats("x", x);
  const CheckedExperts checked(kCheck, experts, x.dtype);
  const detail::Routes routes = detail::checked_routes(kCheck, plan, checked.count);
  detail::check_tokens(kCheck, x, weights, plan.num_tokens, plan.k, checked);
  detail::check_sum(kCheck, x, out, options.add);
  const Matrix pre =
      options.saved ? checked_saved(*options.saved, routes.num_rows, checked) : Matrix();
  Arena arena = kCheck.scratch(scratch, scratch_bytes<ForwardLayout>(routes.num_rows, checked));
  const ForwardLayout layout(arena, routes.num_rows, checked);

  const detail::Passes run(device, {.routes = routes,
                                    .offsets = plan.offsets.data(),
                                    .weights = weights,
                                    .dtype = x.dtype,
                                    .out = layout.schedule});
  run.gemm({.epilogue = Epilogue::kActivate,
            .rows = x,
            .gathers = true,
            .linear = checked.up,
            .allows_tf32 = experts.up.allow_tf32,
            .out = layout.activated,
            .activation = checked.activation,
            .pre = pre});
  run.gemm({.epilogue = Epilogue::kLinear,
            .rows = layout.activated,
            .linear = checked.down,
            .allows_tf32 = experts.down.allow_tf32,
            .out = layout.results,
            .is_weighted = true});
  run.reduce({.rows = layout.results, .add = options.add.value_or(ConstMatrix()), .out = out},
             routes);
}

void expert_mlp_backward(const Device& device, ConstMatrix grad, ConstMatrix x, const Plan& plan,
                         ConstMatrix weights, const Experts& experts,
                         std::span<const std::byte> saved, const ExpertGradients& out,
                         Scratch scratch) {
  kCheck.floats("x", x);
  const CheckedExperts checked(kCheck, experts, x.dtype);
  const detail::Routes routes = detail::checked_routes(kCheck, plan, checked.count);
  detail::check_tokens(kCheck, x, weights, plan.num_tokens, plan.k, checked);
  kCheck.dtype("grad", grad, x.dtype);
  kCheck.shape("grad", grad, x.rows, x.cols, "like x");
  if (out.x) detail::checked_result(kCheck, "out.x", *out.x, x.dtype, x.rows, x.cols, "like x");
  if (out.weights) {
    kCheck.floats("out.weights", *out.weights);
    detail::checked_result(kCheck, "out.weights", *out.weights, out.weights->dtype, plan.num_tokens,
                           plan.k, "one per slot");
  }
  detail::check_gradients(kCheck, "out.up", out.up, checked.up, checked.count);
  detail::check_gradients(kCheck, "out.down", out.down, checked.down, checked.count);
  const Matrix pre = checked_saved(saved, routes.num_rows, checked);
  Arena arena = kCheck.scratch(scratch, scratch_bytes<BackwardLayout>(routes.num_rows, checked));
  const BackwardLayout layout(arena, routes.num_rows, checked);

  const detail::Passes run(device, {.routes = routes,
                                    .offsets = plan.offsets.data(),
                                    .weights = weights,
                                    .dtype = x.dtype,
                                    .sorts = out.up.weight || out.down.weight,
                                    .out = layout.schedule});
  const bool passes_activation = out.x || out.weights || out.up.weight || out.up.bias;
  if (passes_activation || out.down.weight) {
    run.gemm({.epilogue = Epilogue::kActivateBackward,
              .rows = grad,
              .gathers = true,
              .linear = checked.down.adjoint(),
              .allows_tf32 = experts.down.allow_tf32,
              .out = out.down.weight ? layout.weighted : Matrix(),
              .activation = checked.activation,
              .pre = pre,
              .grad_pre = layout.grad_pre,
              .dots = layout.dots,
              .skips_product = !passes_activation});
  }
  if (out.weights && weights.rows * weights.cols > 0) {
    const detail::RoutingGradientJob job{layout.schedule,   routes,      layout.dots, grad,
                                         checked.down.bias, *out.weights};
    std::visit([&](const auto& on) { detail::backend::routing_gradient(on, job); }, device);
  }
  run.weight_gradient(experts.down, out.down, grad, false, layout.weighted);
  run.bias_gradient(out.down, grad, true, true, layout.tile_sums);
  run.weight_gradient(experts.up, out.up, x, true, layout.grad_pre);
  run.bias_gradient(out.up, layout.grad_pre, false, false, layout.tile_sums);
  if (!out.x) return;
  run.gemm({.epilogue = Epilogue::kLinear,
            .rows = layout.grad_pre,
            .linear = checked.up.adjoint(),
            .allows_tf32 = experts.up.allow_tf32,
            .out = layout.grad_rows});
  run.reduce({.rows = layout.grad_rows, .out = *out.x}, routes);
}

}  // namespace tokenyard
