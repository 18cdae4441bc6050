#include "tokenyard/decode.h"

#include "core/backend.h"
#include "core/experts/checks.h"
#include "core/gemm/choice.h"

namespace tokenyard {
namespace {

using detail::Arena;
using detail::CheckedExperts;
constexpr detail::Check kCheck("expert_mlp");

CheckedExperts checked_for_streaming(const Experts& experts, DType dtype) {
  const CheckedExperts checked(kCheck, experts, dtype);
  if (dtype == DType::kFloat64) kCheck.fail("the experts must be float16, bfloat16 or float32");
  return checked;
}

struct Layout {
  int32_t team;
  int32_t* rows;
  int32_t* counts;
  detail::Group* groups;
  Matrix activated;
  Matrix results;
  /// Each product has its own, as the second may start before the first has ended.
  float* low_up;
  float* low_down;

  Layout(Arena& arena, const Device& device, int64_t num_slots, const CheckedExperts& experts)
      : team(detail::choose_team(device, num_slots, experts.count, experts.up, experts.down)),
        rows(arena.take<int32_t>(num_slots)),
        counts(arena.take<int32_t>(experts.count)),
        groups(arena.take<detail::Group>(detail::most_groups(num_slots, experts.count, team))),
        activated(arena.matrix(experts.dtype(), num_slots, experts.width())),
        results(arena.matrix(experts.dtype(), num_slots, experts.hidden())),
        low_up(arena.take<float>(num_slots * experts.given.up.lora.value_or(LoRA()).a.rows)),
        low_down(arena.take<float>(num_slots * experts.given.down.lora.value_or(LoRA()).a.rows)) {}
};

}  // namespace

bool prefers_decode(const Device& device, int64_t num_tokens, int64_t k, const Experts& experts) {
  const CheckedExperts checked(kCheck, experts, experts.up.weight.dtype);
  const detail::LayerShape shape{checked.dtype(),
                                 checked.count,
                                 checked.hidden(),
                                 checked.width(),
                                 experts.up.packed || experts.down.packed,
                                 experts.down.transposed};
  return kCheck.slots(num_tokens, k) <= detail::layer_path(device, shape).most_streamed_slots;
}

size_t decode_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                            const Experts& experts) {
  return detail::layout_bytes<Layout>(device, kCheck.slots(num_tokens, k),
                                      checked_for_streaming(experts, experts.up.weight.dtype));
}

void decode(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
            const Experts& experts, Matrix out, Scratch scratch, std::optional<ConstMatrix> add) {
  kCheck.floats("x", x);
  const CheckedExperts checked = checked_for_streaming(experts, x.dtype);
  kCheck.integers("expert_ids", expert_ids);
  kCheck.shape("expert_ids", expert_ids, x.rows, expert_ids.cols, "one row per token");
  detail::check_tokens(kCheck, x, weights, x.rows, expert_ids.cols, checked);
  detail::check_sum(kCheck, x, out, add);
  const int32_t num_slots = kCheck.slots(x.rows, expert_ids.cols);
  Arena arena = kCheck.scratch(scratch, detail::layout_bytes<Layout>(device, num_slots, checked));
  if (out.rows * out.cols == 0) return;

  const Layout layout(arena, device, num_slots, checked);
  const auto k = static_cast<int32_t>(expert_ids.cols);
  const detail::StreamJob up{.in = x,
                             .slots_per_row = k,
                             .ids = expert_ids,
                             .num_experts = checked.count,
                             .linear = checked.up,
                             .activation = checked.activation,
                             .weights = weights,
                             .out = layout.activated,
                             .is_first = true,
                             .rows = layout.rows,
                             .groups = layout.groups,
                             .team = layout.team,
                             .counts = layout.counts,
                             .lora = experts.up.lora.value_or(LoRA()),
                             .low = layout.low_up};
  detail::StreamJob down = up;
  down.in = layout.activated;
  down.slots_per_row = 1;
  down.linear = checked.down;
  down.activation.layout = Activation::Layout::kUngated;
  down.out = layout.results;
  down.is_first = false;
  down.lora = experts.down.lora.value_or(LoRA());
  down.low = layout.low_down;
  std::visit(
      [&](const auto& on) {
        if (num_slots > 0) {
          detail::backend::stream(on, up);
          detail::backend::stream(on, down);
        }
        detail::backend::reduce(
            on, {.rows = layout.results, .add = add.value_or(ConstMatrix()), .out = out},
            {layout.rows, nullptr, static_cast<int32_t>(x.rows), k, num_slots});
      },
      device);
}

}  // namespace tokenyard
