#include "core/experts/checks.h"
#include "core/experts/passes.h"

namespace tokenyard {
namespace {

using detail::Arena;
using detail::Linear;
constexpr detail::Check kCheck("grouped_linear");

struct Layout {
  detail::Schedule schedule;
  Matrix tile_sums;

  Layout(Arena& arena, int64_t num_rows, int64_t num_experts, const Linear& linear)
      : schedule(arena, detail::checked_rows(kCheck, num_rows, num_experts, linear), num_experts,
                 linear.weight.dtype),
        tile_sums(arena.matrix(detail::sum_dtype(linear.weight.dtype), schedule.most_tiles,
                               linear.outputs())) {}
};

/// What both passes check and set up.
class Call {
 public:
  Call(const ConstMatrix& rows, const Plan& plan, const ExpertLinear& given)
      : num_experts(std::ssize(plan.offsets) - 1),
        linear(detail::checked_linear(kCheck, "weight", "bias", given, num_experts, rows.dtype)),
        routes_(detail::checked_routes(kCheck, plan, num_experts)),
        offsets_(plan.offsets.data()),
        allows_tf32_(given.allow_tf32) {
    if (given.lora) kCheck.fail("the weight has a LoRA, which only expert_mlp and decode take");
    kCheck.input("rows", rows);
    kCheck.shape("rows", rows, routes_.num_rows, linear.inputs(), "to match the plan and weight");
  }

  [[nodiscard]] Layout lay_out(Scratch scratch) const {
    Arena arena = kCheck.scratch(
        scratch, detail::layout_bytes<Layout>(routes_.num_rows, num_experts, linear));
    return {arena, routes_.num_rows, num_experts, linear};
  }

  [[nodiscard]] detail::ScheduleJob schedule(const Layout& layout, bool sorts) const {
    return {.routes = routes_,
            .offsets = offsets_,
            .by_token = false,
            .dtype = linear.weight.dtype,
            .sorts = sorts,
            .out = layout.schedule};
  }

  /// out = map(in), with zeros in its padding rows.
  void apply(const Device& device, const detail::Passes& run, const Linear& map,
             const ConstMatrix& in, const Matrix& out) const {
    run.gemm({.epilogue = detail::Epilogue::kLinear,
              .rows = in,
              .linear = map,
              .allows_tf32 = allows_tf32_,
              .out = out});
    if (out.rows * out.cols == 0) return;
    std::visit([&](const auto& on) { detail::backend::zero_padding(on, routes_, out); }, device);
  }

  int64_t num_experts;
  Linear linear;

 private:
  detail::Routes routes_;
  const int32_t* offsets_;
  bool allows_tf32_;
};

}  // namespace

size_t grouped_linear_scratch_bytes(const Device&, int64_t num_rows, int64_t num_experts,
                                    const ExpertLinear& linear) {
  return detail::layout_bytes<Layout>(
      num_rows, num_experts,
      detail::checked_linear(kCheck, "weight", "bias", linear, num_experts, linear.weight.dtype));
}

void grouped_linear(const Device& device, ConstMatrix rows, const Plan& plan,
                    const ExpertLinear& linear, Matrix out, Scratch scratch) {
  const Call call(rows, plan, linear);
  detail::checked_result(kCheck, "out", out, rows.dtype, rows.rows, call.linear.outputs(),
                         "one per output of each row");
  kCheck.apart("out", out, "rows", rows);
  const detail::Passes run(device, call.schedule(call.lay_out(scratch), false));
  call.apply(device, run, call.linear, rows, out);
}

void grouped_linear_backward(const Device& device, ConstMatrix grad, ConstMatrix rows,
                             const Plan& plan, const ExpertLinear& linear,
                             std::optional<Matrix> grad_rows, const LinearGradients& wanted,
                             Scratch scratch) {
  const LinearGradients grad_linear = detail::with_strides(wanted);
  const Call call(rows, plan, linear);
  kCheck.dtype("grad", grad, rows.dtype);
  kCheck.shape("grad", grad, rows.rows, call.linear.outputs(), "one per output of each row");
  if (grad_rows) {
    detail::checked_result(kCheck, "grad_rows", *grad_rows, rows.dtype, rows.rows, rows.cols,
                           "like rows");
    kCheck.apart("grad_rows", *grad_rows, "grad", grad);
  }
  detail::check_gradients(kCheck, "grad_linear", grad_linear, call.linear, std::nullopt,
                          call.num_experts);
  const Layout layout = call.lay_out(scratch);
  const detail::Passes run(device, call.schedule(layout, grad_linear.weight.has_value()));
  run.weight_gradient(linear, grad_linear, grad, false, rows);
  run.bias_gradient(grad_linear, grad, true, false, layout.tile_sums);
  if (grad_rows) call.apply(device, run, call.linear.adjoint(), grad, *grad_rows);
}

}  // namespace tokenyard
