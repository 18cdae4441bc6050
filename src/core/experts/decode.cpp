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

detail::TeamShape team_shape(int64_t num_slots, const CheckedExperts& experts) {
  const bool has_lora = experts.given.up.lora || experts.given.down.lora;
  return {num_slots, experts.count, experts.up, experts.down, has_lora};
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
  detail::WideTeamScratch wide;

  Layout(Arena& arena, const Device& device, int64_t num_tokens, int64_t num_slots,
         const CheckedExperts& experts)
      : team(detail::choose_team(team_shape(num_slots, experts), detail::gpu_of(device),
                                 detail::gemm_override())),
        rows(arena.take<int32_t>(num_slots)),
        counts(arena.take<int32_t>(experts.count)),
        groups(arena.take<detail::Group>(detail::most_groups(num_slots, experts.count, team))),
        activated(inputs(arena, experts.dtype(), num_slots, experts.width())),
        results(arena.matrix(experts.dtype(), num_slots, experts.hidden())),
        low_up(arena.take<float>(num_slots * experts.given.up.lora.value_or(LoRA()).a.rows)),
        low_down(arena.take<float>(num_slots * experts.given.down.lora.value_or(LoRA()).a.rows)) {
    if (!is_wide()) return;
    wide = {inputs(arena, experts.dtype(), num_tokens, experts.hidden()), arena.take<uint32_t>(2),
            arena.take<uint32_t>(detail::most_groups(num_slots, experts.count, team) / team)};
  }

  [[nodiscard]] bool is_wide() const { return team == detail::kWideTeamGroups; }

  /// Room for a product's inputs.
  Matrix inputs(Arena& arena, DType dtype, int64_t count, int64_t cols) const {
    Matrix padded = arena.matrix(dtype, count,
                                 detail::round_up(cols, is_wide() ? detail::kReorderedInputs : 1));
    padded.cols = cols;
    return padded;
  }
};

}  // namespace

bool prefers_decode(const Device& device, int64_t num_tokens, int64_t k, const Experts& experts) {
  const CheckedExperts checked(kCheck, experts, experts.up.weight.dtype);
  const int32_t num_slots = kCheck.slots(num_tokens, k);
  const detail::LayerShape shape{
      .dtype = checked.dtype(),
      .num_experts = checked.count,
      .hidden = checked.hidden(),
      .width = checked.width(),
      .is_packed = experts.up.packed || experts.down.packed,
      .is_transposed = experts.down.transposed,
      .suits_wide_teams = detail::suits_wide_teams(
          team_shape(num_slots, checked), detail::gpu_of(device), detail::gemm_override())};
  return num_slots <= detail::layer_path(device, shape).most_streamed_slots;
}

size_t decode_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                            const Experts& experts) {
  return detail::layout_bytes<Layout>(device, num_tokens, kCheck.slots(num_tokens, k),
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
  Arena arena =
      kCheck.scratch(scratch, detail::layout_bytes<Layout>(device, x.rows, num_slots, checked));
  if (out.rows * out.cols == 0) return;

  const Layout layout(arena, device, x.rows, num_slots, checked);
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
                             .wide = layout.wide,
                             .lora = checked.given.up.lora.value_or(LoRA()),
                             .low = layout.low_up};
  detail::StreamJob down = up;
  down.in = layout.activated;
  down.slots_per_row = 1;
  down.linear = checked.down;
  down.activation.layout = Activation::Layout::kUngated;
  down.out = layout.results;
  down.is_first = false;
  down.lora = checked.given.down.lora.value_or(LoRA());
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
