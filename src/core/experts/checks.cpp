#include "core/experts/checks.h"

#include <array>
#include <string>

#include "core/formats/checks.h"

namespace tokenyard::detail {
namespace {

Packed checked_packing(const Check& check, Check::Name name, const ExpertLinear& linear,
                       const QuantizedWeight& weight, int64_t num_experts) {
  const Packed packed = checked_packed(check, name, weight, num_experts);
  if (linear.weight.data != nullptr || linear.transposed)
    check.fail(name, " is packed, so it must have no dense data and cannot be transposed");
  if (linear.weight.dtype == DType::kFloat64)
    check.fail(name, " is packed, so the dtype must be float16, bfloat16 or float32");
  check.shape(name, linear.weight, packed.rows, packed.cols, "like its codes");
  return packed;
}

template <class Void>
void check_factor(const Check& check, Check::Name name, Check::Name part,
                  const FactorView<Void>& factor, int64_t rows, int64_t cols) {
  if (factor.rows != rows || factor.cols != cols) {
    check.fail(name, "'s ", part, " has shape ", std::array{factor.rows, factor.cols},
               ", but must be ", std::array{rows, cols});
  }
  if ((factor.expert_stride | factor.row_stride | factor.col_stride) < 0)
    check.fail(name, "'s ", part, " has a negative stride");
  check.floats(part, {factor.data, factor.dtype, rows, cols, 0});
}

void check_lora(const Check& check, Check::Name name, const LoRA& lora, const Linear& linear) {
  // A factor's elements, once it is padded, must have 32-bit places.
  const int64_t most =
      kMaxIndex / greater<int64_t>(greater(linear.inputs(), linear.outputs()), 1024);
  const int64_t rank = check.range("a LoRA's rank", lora.a.rows, 0, greater<int64_t>(most - 8, 0));
  check_factor(check, name, "lora.a", lora.a, rank, linear.inputs());
  check_factor(check, name, "lora.b", lora.b, linear.outputs(), rank);
}

}  // namespace

Linear checked_linear(const Check& check, Check::Name name, Check::Name bias_name,
                      const ExpertLinear& given, int64_t num_experts, DType dtype) {
  const ExpertLinear linear = with_strides(given);
  check.range("the number of experts", num_experts, 1);
  const ConstMatrix dense =
      linear.packed ? ConstMatrix(nullptr, linear.weight.dtype, 0, 0) : linear.weight;
  check.floats(name, dense);
  check.dtype(name, dense, dtype);
  check.range("an expert's stride", linear.expert_stride, 0, INT64_MAX);
  // A tile's last column must still have an index.
  check.range("an expert's width", greater(linear.weight.rows, linear.weight.cols), 0,
              kMaxIndex - 1024);
  Linear checked{linear.weight, linear.expert_stride, linear.transposed, {}};
  if (linear.packed) {
    checked.packed = checked_packing(check, name, linear, *linear.packed, num_experts);
    checked.weight.stride = checked.expert_stride = 0;
  }
  if (linear.lora) check_lora(check, name, *linear.lora, checked);
  if (!linear.bias) return checked;
  check.dtype(bias_name, *linear.bias, dtype);
  check.shape(bias_name, *linear.bias, num_experts, checked.outputs(),
              "one per output of each expert");
  checked.bias = *linear.bias;
  return checked;
}

CheckedExperts::CheckedExperts(const Check& check, const Experts& experts, DType dtype)
    : up(checked_linear(check, "w_up", "b_up", experts.up, experts.count, dtype)),
      down(checked_linear(check, "w_down", "b_down", experts.down, experts.count, dtype)),
      count(static_cast<int32_t>(experts.count)),
      activation(experts.activation),
      given{experts.count, with_strides(experts.up), with_strides(experts.down)} {
  const int64_t made = check.range("the expert width", check.width(activation, up.outputs()), 1);
  if (down.inputs() != made || down.outputs() != up.inputs()) {
    check.fail("w_down takes ", down.inputs(), " columns to ", down.outputs(),
               ", but w_up and the activation take ", up.inputs(), " to ", made);
  }
}

void check_tokens(const Check& check, const ConstMatrix& x, const ConstMatrix& weights,
                  int64_t num_tokens, int64_t k, const CheckedExperts& experts) {
  check.shape("x", x, num_tokens, experts.hidden(), "a row per token, as wide as w_up's input");
  check.floats("weights", weights);
  check.shape("weights", weights, num_tokens, k, "one per slot");
}

void check_sum(const Check& check, const ConstMatrix& x, const Matrix& out,
               const std::optional<ConstMatrix>& add) {
  checked_result(check, "out", out, x.dtype, x.rows, x.cols, "like x");
  if (!add) return;
  check.floats("add", *add);
  check.shape("add", *add, x.rows, x.cols, "like x");
}

Matrix checked_result(const Check& check, Check::Name name, const Matrix& out, DType dtype,
                      int64_t rows, int64_t cols, Check::Name what) {
  check.output(name, out);
  check.dtype(name, out, dtype);
  check.shape(name, out, rows, cols, what);
  return out;
}

void check_gradients(const Check& check, Check::Name name, const LinearGradients& gradients,
                     const Linear& linear, const std::optional<LoRA>& lora, int64_t num_experts) {
  if (lora && gradients.lora_a)
    check_factor(check, name, "lora_a", *gradients.lora_a, lora->a.rows, lora->a.cols);
  if (lora && gradients.lora_b)
    check_factor(check, name, "lora_b", *gradients.lora_b, lora->b.rows, lora->b.cols);
  if (!lora && (gradients.lora_a || gradients.lora_b))
    check.fail(name, " wants a factor's gradient, but there is no LoRA");
  const ConstMatrix& like = linear.weight;
  if (const auto& weight = gradients.weight) {
    if (linear.packed.is_present)
      check.fail(name, ".weight is wanted, but a packed weight is frozen");
    const std::string own = std::string(name) + ".weight";
    checked_result(check, own, *weight, like.dtype, like.rows, like.cols, "like the weight");
    check.apart(own, *weight, "the weight", like);
    const int64_t extent =
        like.rows * like.cols > 0 ? (like.rows - 1) * weight->stride + like.cols : 0;
    check.range(std::string(name) + ".expert_stride", gradients.expert_stride,
                num_experts > 1 ? extent : 0, INT64_MAX);
  }
  if (const auto& bias = gradients.bias) {
    checked_result(check, std::string(name) + ".bias", *bias, like.dtype, num_experts,
                   linear.outputs(), "one per output of each expert");
  }
}

int32_t checked_rows(const Check& check, int64_t num_rows, int64_t num_experts,
                     const Linear& linear) {
  const int32_t rows = check.range("the number of rows", num_rows, 0, kMaxIndex - 1024);
  const int64_t across = ceil_div(greater(linear.inputs(), linear.outputs()), kDotColumns);
  const int64_t down = ceil_div(lesser(linear.inputs(), linear.outputs()), kDotColumns) + 1;
  const int64_t row_tiles = greater(rows / kTileRows + num_experts, down * num_experts);
  if (across > kMaxIndex / row_tiles) check.fail("the rows and weights are too large for one call");
  return rows;
}

Routes checked_routes(const Check& check, const Plan& plan, int64_t num_experts) {
  const Routes routes = check.routes(plan);
  check.array("plan.offsets", plan.offsets, num_experts + 1);
  return routes;
}

}  // namespace tokenyard::detail
