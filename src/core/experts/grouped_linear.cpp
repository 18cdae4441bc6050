#include "core/experts/gemms.h"

namespace tokenyard {
namespace detail {
namespace {

constexpr Check kCheck("grouped_linear");

/// Both passes check and lay out the same things.
class LinearCall {
 public:
  LinearCall(Arena& arena, const Launcher& launch, int64_t num_rows, int64_t num_experts,
             const Linear& linear)
      : linear_(linear),
        product_(choose_gemm(linear, static_cast<int32_t>(num_experts), num_rows,
                             linear.inputs() * linear.outputs() * num_experts, launch.machine)),
        gemms_(
            arena, launch, num_rows, num_experts, linear.weight.dtype,
            {product_.staged_experts * staged_values(linear, launch.machine),
             Gemms::padded_values(num_rows, linear.inputs(), linear.weight.dtype, launch.machine) +
                 Gemms::padded_values(num_rows, linear.outputs(), linear.weight.dtype,
                                      launch.machine)}),
        tile_sums_(gemms_.tile_sums(arena, linear.outputs())),
        spare_(arena.matrix(linear.weight.dtype,
                            product_.kernel == Kernel::kSm90PackedGemm ? num_rows : 0,
                            linear.inputs())) {}

  void forward(const ConstMatrix& rows, const Plan& plan, const Matrix& out) const {
    kCheck.result("out", out, rows.dtype, rows.rows, linear_.outputs(),
                  "one per output of each row");
    kCheck.apart("out", out, "rows", rows);
    apply(linear_, rows, schedule(rows, plan, false), out);
  }

  void backward(const ConstMatrix& grad, const ConstMatrix& rows, const Plan& plan,
                const std::optional<Matrix>& grad_rows, const LinearGradients& wanted) const {
    kCheck.dtype("grad", grad, rows.dtype);
    kCheck.shape("grad", grad, rows.rows, linear_.outputs(), "one per output of each row");
    if (grad_rows) {
      kCheck.result("grad_rows", *grad_rows, rows.dtype, rows.rows, rows.cols, "like rows");
      kCheck.apart("grad_rows", *grad_rows, "grad", grad);
    }
    const LinearGradients out =
        checked_gradients(kCheck, "grad_linear", wanted, linear_, gemms_.tiles.num_experts);
    const RowMap row_map = schedule(rows, plan, out.weight.has_value());
    gemms_.weight_gradient(linear_, out, grad, false, rows);
    gemms_.bias_gradient(out, {grad, true}, false, tile_sums_);
    if (grad_rows) apply(linear_.adjoint(), grad, row_map, *grad_rows);
  }

 private:
  [[nodiscard]] RowMap schedule(const ConstMatrix& rows, const Plan& plan, bool sorts) const {
    const RowMap row_map = checked_row_map(kCheck, plan, gemms_.tiles.num_experts);
    kCheck.input("rows", rows);
    kCheck.shape("rows", rows, row_map.num_rows, linear_.inputs(), "to match the plan and weight");
    gemms_.schedule(row_map, plan, std::nullopt, sorts);
    return row_map;
  }

  /// This writes out = map(in), with zeros in its padding rows.
  void apply(const Linear& map, const ConstMatrix& in, const RowMap& row_map,
             const Matrix& out) const {
    gemms_.run(
        "linear",
        {.epilogue = Epilogue::kLinear, .rows = in, .linear = map, .out = out, .spare = spare_},
        product_);
    if (out.rows * out.cols == 0) return;
    gemms_.launch("padding", [&](const auto& on) { backend::zero_padding(on, row_map, out); });
  }

  const Linear& linear_;
  Product product_;
  Gemms gemms_;
  Matrix tile_sums_;
  Matrix spare_;
};

Linear checked(const ExpertLinear& given, int64_t num_rows, int64_t num_experts, DType dtype) {
  const Linear linear = checked_linear(kCheck, "weight", "bias", given, num_experts, dtype);
  if (given.lora) kCheck.fail("the weight has a LoRA, which only expert_mlp and decode take");
  check_rows(kCheck, num_rows, num_experts, linear);
  return linear;
}

template <class Run>
void with_call(const Device& device, DType dtype, const Plan& plan, const ExpertLinear& given,
               bool is_backward, Scratch scratch, Run run) {
  const int64_t rows = std::ssize(plan.sources);
  const int64_t experts = std::ssize(plan.offsets) - 1;
  const Linear linear = checked(given, rows, experts, dtype);
  const Launcher launch{device};
  Arena arena = kCheck.scratch(scratch, layout_bytes<LinearCall>(launch, rows, experts, linear));
  checked_row_map(kCheck, plan, experts);
  const Lease lease = launch.fetch(given.cached, demand_of(plan, is_backward));
  run(LinearCall(arena, launch, rows, experts, linear));
}

}  // namespace
}  // namespace detail

size_t grouped_linear_scratch_bytes(const Device& device, int64_t num_rows, int64_t num_experts,
                                    const ExpertLinear& linear) {
  return detail::layout_bytes<detail::LinearCall>(
      detail::Launcher{device}, num_rows, num_experts,
      detail::checked(linear, num_rows, num_experts, linear.weight.dtype));
}

void grouped_linear(const Device& device, ConstMatrix rows, const Plan& plan,
                    const ExpertLinear& linear, Matrix out, Scratch scratch) {
  detail::with_call(device, rows.dtype, plan, linear, false, scratch,
                    [&](const auto& call) { call.forward(rows, plan, out); });
}

void grouped_linear_backward(const Device& device, ConstMatrix grad, ConstMatrix rows,
                             const Plan& plan, const ExpertLinear& linear,
                             std::optional<Matrix> grad_rows, const LinearGradients& grad_linear,
                             Scratch scratch) {
  detail::with_call(device, rows.dtype, plan, linear, true, scratch, [&](const auto& call) {
    call.backward(grad, rows, plan, grad_rows, grad_linear);
  });
}

}  // namespace tokenyard
