#include "tokenyard/decode.h"

#include <string>

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {
namespace {

using detail::Arena;
constexpr detail::Check kCheck("expert_mlp");

int64_t inputs(const ExpertLinear& linear) {
  return linear.transposed ? linear.weight.rows : linear.weight.cols;
}
int64_t outputs(const ExpertLinear& linear) {
  return linear.transposed ? linear.weight.cols : linear.weight.rows;
}

void check_linear(std::string_view weight_name, std::string_view bias_name,
                  const ExpertLinear& linear, int64_t count, DType dtype) {
  kCheck.dtype(weight_name, linear.weight, dtype);
  kCheck.range("an expert's stride", linear.expert_stride, 0, INT64_MAX);
  kCheck.range("an expert's width", detail::greater(linear.weight.rows, linear.weight.cols));
  if (!linear.bias) return;
  kCheck.dtype(bias_name, *linear.bias, dtype);
  kCheck.shape(bias_name, *linear.bias, count, outputs(linear), "one per output of each expert");
}

void check_experts(const Experts& experts, DType dtype) {
  kCheck.range("the number of experts", experts.count, 1);
  check_linear("w_up", "b_up", experts.up, experts.count, dtype);
  check_linear("w_down", "b_down", experts.down, experts.count, dtype);
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16 && dtype != DType::kFloat32)
    kCheck.fail("the experts must be float16, bfloat16 or float32");
  const int64_t width =
      kCheck.range("the expert width", kCheck.width(experts.activation, outputs(experts.up)), 1);
  if (inputs(experts.down) != width || outputs(experts.down) != inputs(experts.up)) {
    kCheck.fail("w_down takes ", inputs(experts.down), " columns to ", outputs(experts.down),
                ", but w_up and the activation take ", inputs(experts.up), " to ", width);
  }
}

struct Layout {
  int32_t* rows;
  detail::Group* groups;
  Matrix activated;
  Matrix results;

  Layout(Arena& arena, int64_t num_slots, const Experts* experts)
      : rows(arena.take<int32_t>(num_slots)),
        groups(arena.take<detail::Group>(detail::most_groups(num_slots, experts->count))),
        activated(arena.matrix(experts->up.weight.dtype, num_slots, inputs(experts->down))),
        results(arena.matrix(experts->up.weight.dtype, num_slots, outputs(experts->down))) {}
};

}  // namespace

size_t decode_scratch_bytes(const Device&, int64_t num_tokens, int64_t k, const Experts& experts) {
  check_experts(experts, experts.up.weight.dtype);
  return detail::layout_bytes<Layout>(kCheck.slots(num_tokens, k), &experts);
}

void decode(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
            const Experts& experts, Matrix out, Scratch scratch, std::optional<ConstMatrix> add) {
  kCheck.floats("x", x);
  check_experts(experts, x.dtype);
  kCheck.shape("x", x, x.rows, inputs(experts.up), "as wide as w_up's input");
  kCheck.integers("expert_ids", expert_ids);
  kCheck.shape("expert_ids", expert_ids, x.rows, expert_ids.cols, "one row per token");
  kCheck.floats("weights", weights);
  kCheck.shape("weights", weights, x.rows, expert_ids.cols, "one per slot");
  kCheck.output("out", out);
  kCheck.dtype("out", out, x.dtype);
  kCheck.shape("out", out, x.rows, x.cols, "like x");
  if (add) {
    kCheck.floats("add", *add);
    kCheck.shape("add", *add, x.rows, x.cols, "like x");
  }
  const int32_t num_slots = kCheck.slots(x.rows, expert_ids.cols);
  Arena arena = kCheck.scratch(scratch, detail::layout_bytes<Layout>(num_slots, &experts));
  if (out.rows * out.cols == 0) return;

  const Layout layout(arena, num_slots, &experts);
  const auto k = static_cast<int32_t>(expert_ids.cols);
  const auto product = [&](const ConstMatrix& in, int32_t slots_per_row, const ExpertLinear& linear,
                           const Activation& activation, const Matrix& result, bool is_first) {
    return detail::StreamJob{in,
                             slots_per_row,
                             expert_ids,
                             static_cast<int32_t>(experts.count),
                             linear.weight,
                             linear.expert_stride,
                             linear.transposed,
                             linear.bias.value_or(ConstMatrix()),
                             activation,
                             result,
                             is_first,
                             layout.rows,
                             layout.groups};
  };
  std::visit(
      [&](const auto& on) {
        if (num_slots > 0) {
          detail::backend::stream(
              on, product(x, k, experts.up, experts.activation, layout.activated, true));
          detail::backend::stream(on, product(layout.activated, 1, experts.down,
                                              detail::kNoActivation, layout.results, false));
        }
        detail::backend::reduce(on, {layout.results, weights, add.value_or(ConstMatrix()), out},
                                {layout.rows, nullptr, static_cast<int32_t>(x.rows), k, num_slots});
      },
      device);
}

}  // namespace tokenyard
