#include "core/experts/adapter.h"
#include "core/experts/checks.h"
#include "core/experts/passes.h"

namespace tokenyard {
namespace {

using detail::Adapter;
using detail::Arena;
using detail::CheckedExperts;
using detail::Epilogue;
using detail::Schedule;
using detail::Unpacking;
constexpr detail::Check kCheck("expert_mlp");

Unpacking unpacking_of(Arena& arena, const Device& device, const Schedule& schedule,
                       const CheckedExperts& experts) {
  return {
      arena, schedule, experts.dtype(),
      detail::unpacked_values(device, schedule.num_rows, experts.count, experts.up, experts.down)};
}

struct ForwardLayout {
  Matrix activated;
  Matrix results;
  Schedule schedule;
  Adapter up;
  Adapter down;
  Unpacking unpacking;

  ForwardLayout(Arena& arena, const Device& device, int64_t num_rows, const CheckedExperts& experts)
      : activated(arena.matrix(experts.dtype(), num_rows, experts.width())),
        results(arena.matrix(experts.dtype(), num_rows, experts.hidden())),
        schedule(arena, num_rows, experts.count, experts.dtype()),
        up(arena, experts.given.up, experts.count, num_rows, false),
        down(arena, experts.given.down, experts.count, num_rows, false),
        unpacking(unpacking_of(arena, device, schedule, experts)) {}
};

struct BackwardLayout {
  Matrix grad_pre;
  /// These two share memory, as the first is used up before the second is made.
  Matrix weighted;
  Matrix grad_rows;
  Matrix dots;
  Schedule schedule;
  Matrix tile_sums;
  Adapter up;
  Adapter down;
  Unpacking unpacking;

  BackwardLayout(Arena& arena, const Device& device, int64_t num_rows,
                 const CheckedExperts& experts)
      : up(arena, experts.given.up, experts.count, num_rows, true),
        down(arena, experts.given.down, experts.count, num_rows, true) {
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
    unpacking = unpacking_of(arena, device, schedule, experts);
  }
};

template <class Layout>
size_t scratch_bytes(const Device& device, int64_t num_rows, const CheckedExperts& experts) {
  return detail::layout_bytes<Layout>(
      device, detail::checked_rows(kCheck, num_rows, experts.count, experts.up), experts);
}

CheckedExperts in_own_dtype(const Experts& experts) {
  return {kCheck, experts, experts.up.weight.dtype};
}

size_t saved_bytes(int64_t num_rows, const CheckedExperts& experts) {
  return detail::checked_rows(kCheck, num_rows, experts.count, experts.up) *
         (detail::padded_rank(experts.given.up.lora) + experts.up.outputs()) *
         detail::size_of(experts.dtype());
}

struct Saved {
  Matrix low;  // the tokens at the rank of up's LoRA
  Matrix pre;
};

Saved checked_saved(std::span<const std::byte> saved, int64_t num_rows,
                    const CheckedExperts& experts) {
  kCheck.buffer("saved", saved, saved_bytes(num_rows, experts));
  const Matrix low(const_cast<std::byte*>(saved.data()), experts.dtype(), num_rows,
                   detail::padded_rank(experts.given.up.lora));
  return {low,
          {detail::address_of(low, num_rows), experts.dtype(), num_rows, experts.up.outputs()}};
}

bool wants_sums_of_rows(const LinearGradients& out) {
  return out.weight || out.lora_a || out.lora_b;
}

}  // namespace

size_t expert_mlp_scratch_bytes(const Device& device, int64_t num_rows, const Experts& experts) {
  return scratch_bytes<ForwardLayout>(device, num_rows, in_own_dtype(experts));
}

size_t expert_mlp_saved_bytes(int64_t num_rows, const Experts& experts) {
  return saved_bytes(num_rows, in_own_dtype(experts));
}

size_t expert_mlp_backward_scratch_bytes(const Device& device, int64_t num_rows,
                                         const Experts& experts) {
  return scratch_bytes<BackwardLayout>(device, num_rows, in_own_dtype(experts));
}

void expert_mlp(const Device& device, ConstMatrix x, const Plan& plan, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                const ExpertMlpOptions& options) {
  kCheck.floats("x", x);
  const CheckedExperts checked(kCheck, experts, x.dtype);
  const detail::Routes routes = detail::checked_routes(kCheck, plan, checked.count);
  detail::check_tokens(kCheck, x, weights, plan.num_tokens, plan.k, checked);
  detail::check_sum(kCheck, x, out, options.add);
  const Saved saved =
      options.saved ? checked_saved(*options.saved, routes.num_rows, checked) : Saved();
  Arena arena =
      kCheck.scratch(scratch, scratch_bytes<ForwardLayout>(device, routes.num_rows, checked));
  const ForwardLayout layout(arena, device, routes.num_rows, checked);

  const detail::Passes run(device,
                           {.routes = routes,
                            .offsets = plan.offsets.data(),
                            .weights = weights,
                            .dtype = x.dtype,
                            .out = layout.schedule},
                           layout.unpacking);
  layout.up.prepare(run);
  layout.down.prepare(run);
  run.gemm(layout.up.forward(run,
                             {.epilogue = Epilogue::kActivate,
                              .rows = x,
                              .gathers = true,
                              .linear = checked.up,
                              .allows_tf32 = experts.up.allow_tf32,
                              .out = layout.activated,
                              .activation = checked.activation,
                              .pre = saved.pre},
                             options.saved ? saved.low : layout.up.low_inputs));
  run.gemm(layout.down.forward(run,
                               {.epilogue = Epilogue::kLinear,
                                .rows = layout.activated,
                                .linear = checked.down,
                                .allows_tf32 = experts.down.allow_tf32,
                                .out = layout.results,
                                .is_weighted = true},
                               layout.down.low_inputs));
  run.reduce({.rows = layout.results, .add = options.add.value_or(ConstMatrix()), .out = out},
             routes);
}

void expert_mlp_backward(const Device& device, ConstMatrix grad, ConstMatrix x, const Plan& plan,
                         ConstMatrix weights, const Experts& experts,
                         std::span<const std::byte> saved, const ExpertGradients& wanted,
                         Scratch scratch) {
  const ExpertGradients out{wanted.x, wanted.weights, detail::with_strides(wanted.up),
                            detail::with_strides(wanted.down)};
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
  detail::check_gradients(kCheck, "out.up", out.up, checked.up, experts.up.lora, checked.count);
  detail::check_gradients(kCheck, "out.down", out.down, checked.down, experts.down.lora,
                          checked.count);
  const auto [low, pre] = checked_saved(saved, routes.num_rows, checked);
  Arena arena =
      kCheck.scratch(scratch, scratch_bytes<BackwardLayout>(device, routes.num_rows, checked));
  const BackwardLayout layout(arena, device, routes.num_rows, checked);

  const detail::Passes run(device,
                           {.routes = routes,
                            .offsets = plan.offsets.data(),
                            .weights = weights,
                            .dtype = x.dtype,
                            .sorts = wants_sums_of_rows(out.up) || wants_sums_of_rows(out.down),
                            .out = layout.schedule},
                           layout.unpacking);
  const bool passes_activation = out.x || out.weights || wants_sums_of_rows(out.up) || out.up.bias;
  layout.up.prepare(run);
  layout.down.prepare(run);
  if (passes_activation || out.down.lora_a) layout.down.take_gradient(run, {grad, true});
  if (passes_activation || wants_sums_of_rows(out.down)) {
    run.gemm(layout.down.backward({.epilogue = Epilogue::kActivateBackward,
                                   .rows = grad,
                                   .gathers = true,
                                   .linear = checked.down.adjoint(),
                                   .allows_tf32 = experts.down.allow_tf32,
                                   .out = wants_sums_of_rows(out.down) ? layout.weighted : Matrix(),
                                   .activation = checked.activation,
                                   .pre = pre,
                                   .grad_pre = layout.grad_pre,
                                   .dots = layout.dots,
                                   .skips_product = !passes_activation}));
  }
  if (out.weights && weights.rows * weights.cols > 0) {
    const detail::RoutingGradientJob job{layout.schedule,   routes,      layout.dots, grad,
                                         checked.down.bias, *out.weights};
    std::visit([&](const auto& on) { detail::backend::routing_gradient(on, job); }, device);
  }
  run.weight_gradient(experts.down, out.down, grad, false, layout.weighted);
  run.bias_gradient(out.down, grad, true, true, layout.tile_sums);
  layout.down.gradient_of_a(run, {layout.weighted}, out.down);
  if (out.down.lora_b) layout.down.take_inputs(run, {layout.weighted}, layout.down.low_inputs);
  layout.down.gradient_of_b(run, {grad, true}, layout.down.low_inputs, out.down);

  run.weight_gradient(experts.up, out.up, x, true, layout.grad_pre);
  run.bias_gradient(out.up, layout.grad_pre, false, false, layout.tile_sums);
  if (out.x || out.up.lora_a) layout.up.take_gradient(run, {layout.grad_pre});
  layout.up.gradient_of_b(run, {layout.grad_pre}, low, out.up);
  layout.up.gradient_of_a(run, {x, true}, out.up);
  if (!out.x) return;
  run.gemm(layout.up.backward({.epilogue = Epilogue::kLinear,
                               .rows = layout.grad_pre,
                               .linear = checked.up.adjoint(),
                               .allows_tf32 = experts.up.allow_tf32,
                               .out = layout.grad_rows}));
  run.reduce({.rows = layout.grad_rows, .out = *out.x}, routes);
}

}  // namespace tokenyard
