#include "core/experts/layer.h"

#include <array>
#include <string>

#include "core/cache/cache.h"

namespace tokenyard::detail {
namespace {

template <class Void>
FactorView<Void> checked_factor(const Check& check, Check::Name name, Check::Name part,
                                FactorView<Void> factor, int64_t rows, int64_t cols) {
  if (factor.rows != rows || factor.cols != cols)
    check.fail(name, "'s ", part, " has shape ", std::array{factor.rows, factor.cols},
               ", but must be ", std::array{rows, cols});
  factor.row_stride = stride_or_dense(factor.row_stride, cols, factor.col_stride);
  factor.expert_stride = greater(stride_or_dense(factor.expert_stride, rows, factor.row_stride),
                                 stride_or_dense(factor.expert_stride, cols, factor.col_stride));
  if ((factor.expert_stride | factor.row_stride | factor.col_stride) < 0)
    check.fail(name, "'s ", part, " has a negative stride");
  check.floats(part, {factor.data, factor.dtype, rows, cols, 0});
  return factor;
}

LoRA checked_lora(const Check& check, Check::Name name, const LoRA& lora, const Linear& linear) {
  // A factor's elements, once it is padded, must have 32-bit places.
  const int64_t most =
      kMaxIndex / greater<int64_t>(greater(linear.inputs(), linear.outputs()), 1024);
  const int64_t rank = check.range("a LoRA's rank", lora.a.rows, 0, greater<int64_t>(most - 8, 0));
  return {checked_factor(check, name, "lora.a", lora.a, rank, linear.inputs()),
          checked_factor(check, name, "lora.b", lora.b, linear.outputs(), rank), lora.scale};
}

Linear checked_weight(const Check& check, Check::Name name, const ExpertLinear& linear,
                      int64_t num_experts, DType dtype) {
  const ConstMatrix& weight = linear.weight;
  const ConstMatrix dense = linear.packed ? ConstMatrix(nullptr, weight.dtype, 0, 0) : weight;
  check.floats(name, dense);
  check.dtype(name, dense, dtype);
  // A tile's last column must still have an index.
  check.range("an expert's width", greater(weight.rows, weight.cols), 0, kMaxIndex - 1024);
  Linear checked{weight, stride_or_dense(linear.expert_stride, weight.rows, weight.stride),
                 linear.transposed};
  check.range("an expert's stride", checked.expert_stride, 0, INT64_MAX);
  if (linear.packed) {
    checked.packed = checked_packed(check, name, *linear.packed, num_experts);
    if (weight.data != nullptr || linear.transposed)
      check.fail(name, " is packed, so it must have no dense data and cannot be transposed");
    check.shape(name, weight, checked.packed.rows, checked.packed.cols, "like its codes");
    checked.weight.stride = checked.expert_stride = 0;
  }
  return checked;
}

Linear checked_cached(const Check& check, Check::Name name, const CachedWeight& cached,
                      int64_t num_experts, DType dtype) {
  Linear linear = cached.in_cache;
  check.range("the number of experts", num_experts, cached.layer->num_experts,
              cached.layer->num_experts);
  if (linear.packed.is_present) linear.weight.dtype = dtype;
  check.floats(name, {nullptr, linear.weight.dtype, 0, 0});
  if (linear.weight.dtype != dtype) {
    check.fail(name, " is offloaded in ", name_of(linear.weight.dtype),
               ", so it cannot be converted to the tokens' ", name_of(dtype));
  }
  return linear;
}

}  // namespace

Linear checked_linear(const Check& check, Check::Name name, Check::Name bias_name,
                      const ExpertLinear& linear, int64_t num_experts, DType dtype) {
  check.range("the number of experts", num_experts, 1);
  Linear checked = linear.cached != nullptr
                       ? checked_cached(check, name, *linear.cached, num_experts, dtype)
                       : checked_weight(check, name, linear, num_experts, dtype);
  if (checked.packed.is_present && dtype == DType::kFloat64)
    check.fail(name, " is packed, so the dtype must be float16, bfloat16 or float32");
  checked.bias = linear.bias.value_or(ConstMatrix());
  checked.allows_tf32 = linear.allow_tf32;
  if (linear.lora) checked.lora = checked_lora(check, name, *linear.lora, checked);
  if (!linear.bias) return checked;
  check.dtype(bias_name, checked.bias, dtype);
  check.shape(bias_name, checked.bias, num_experts, checked.outputs(),
              "one per output of each expert");
  return checked;
}

Layer checked_layer(const Check& check, const Experts& experts, DType dtype) {
  const CachedWeight* cached =
      experts.up.cached != nullptr ? experts.up.cached : experts.down.cached;
  if (experts.down.cached != nullptr && experts.down.cached->layer != cached->layer)
    check.fail("w_up and w_down were offloaded as different layers");
  const Layer layer{checked_linear(check, "w_up", "b_up", experts.up, experts.count, dtype),
                    checked_linear(check, "w_down", "b_down", experts.down, experts.count, dtype),
                    static_cast<int32_t>(experts.count),
                    experts.activation,
                    experts.allow_fp8,
                    cached};
  const int64_t width = check.width(layer.activation, layer.up.outputs());
  if (layer.width() != check.range("the expert width", width, 1) ||
      layer.down.outputs() != layer.hidden()) {
    check.fail("w_down takes ", layer.width(), " columns to ", layer.down.outputs(),
               ", but w_up and the activation take ", layer.hidden(), " to ", width);
  }
  return layer;
}

LinearGradients checked_gradients(const Check& check, Check::Name name, LinearGradients gradients,
                                  const Linear& linear, int64_t num_experts) {
  auto& [weight, expert_stride, bias, lora_a, lora_b] = gradients;
  const auto& [a, b, scale] = linear.lora;
  if ((lora_a || lora_b) && a.cols + b.rows == 0)
    check.fail(name, " wants a factor's gradient, but there is no LoRA");
  if (lora_a) lora_a = checked_factor(check, name, "lora_a", *lora_a, a.rows, a.cols);
  if (lora_b) lora_b = checked_factor(check, name, "lora_b", *lora_b, b.rows, b.cols);
  const ConstMatrix& like = linear.weight;
  const std::string own = std::string(name) + ".weight";
  if (weight && linear.packed.is_present)
    check.fail(own, " is wanted, but a packed weight is frozen");
  if (weight && linear.entries.table != nullptr)
    check.fail(own, " is wanted, but an offloaded weight is frozen");
  if (weight) check.result(own, *weight, like.dtype, like.rows, like.cols, "like the weight");
  if (bias)
    check.result(std::string(name) + ".bias", *bias, like.dtype, num_experts, linear.outputs(),
                 "one per output of each expert");
  if (!weight) return gradients;
  check.apart(own, *weight, "the weight", like);
  expert_stride = stride_or_dense(expert_stride, weight->rows, weight->stride);
  const bool may_overlap = num_experts > 1 && like.rows * like.cols > 0;
  check.range(std::string(name) + ".expert_stride", expert_stride,
              may_overlap ? (like.rows - 1) * weight->stride + like.cols : 0, INT64_MAX);
  return gradients;
}

void check_rows(const Check& check, int64_t num_rows, int64_t num_experts, const Linear& linear) {
  const int32_t rows = check.range("the number of rows", num_rows, 0, kMaxIndex - 1024);
  const int64_t across = ceil_div(greater(linear.inputs(), linear.outputs()), kNarrowColumns);
  const int64_t down = ceil_div(lesser(linear.inputs(), linear.outputs()), kNarrowColumns) + 1;
  const int64_t row_tiles = greater(rows / kTileRows + num_experts, down * num_experts);
  if (across > kMaxIndex / row_tiles) check.fail("the rows and weights are too large for one call");
}

RowMap checked_row_map(const Check& check, const Plan& plan, int64_t num_experts) {
  const RowMap row_map = check.row_map(plan);
  check.array("plan.offsets", plan.offsets, num_experts + 1);
  return row_map;
}

}  // namespace tokenyard::detail
