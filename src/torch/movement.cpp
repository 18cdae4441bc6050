#include "operators.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

ConstMatrix expert_rows(Call& call, const Tensor& rows) {
  call.expect_dimensions("rows", rows, 2);
  return call.floats("rows", rows);
}

std::optional<ConstMatrix> gate_column(Call& call, const OptionalTensor& gates) {
  return gates ? std::optional(call.column("gates", *gates, true)) : std::nullopt;
}

Tensor dispatch_op(const Tensor& x, const Tensor& plan_rows, const Tensor& sources,
                   const OptionalTensor& weights) {
  Call call("dispatch", "x", x);
  const Plan plan = plan_view(call, plan_rows, sources);
  const ConstMatrix tokens = weights ? call.floats("x", x) : call.matrix("x", x);
  expect_tokens(call, "x", x, plan_rows);
  const auto scales = slot_values(call, "weights", weights, plan_rows);
  const Output rows = call.empty(std::array{sources.numel(), shape_of(x).back()}, dtype_of(x));
  dispatch(call.device(), tokens, plan, rows.matrix, scales);
  return rows.tensor;
}

/// The scales come as [blocks, R].
std::tuple<Tensor, Tensor> dispatch_fp8_op(const Tensor& x, const Tensor& plan_rows,
                                           const Tensor& sources, int64_t block,
                                           bool power_of_two) {
  Call call("dispatch_fp8", "x", x);
  const Plan plan = plan_view(call, plan_rows, sources);
  const ConstMatrix tokens = call.floats("x", x);
  expect_tokens(call, "x", x, plan_rows);
  const int64_t blocks = block > 0 ? (tokens.cols + block - 1) / block : 0;
  const Output rows =
      call.empty(std::array{sources.numel(), tokens.cols}, aoti_torch_dtype_float8_e4m3fn());
  const Output scales = call.empty(std::array{blocks, sources.numel()}, aoti_torch_dtype_float32());
  dispatch_fp8(call.device(), tokens, plan, rows.matrix, scales.matrix, {block, power_of_two});
  return {rows.tensor, scales.tensor};
}

Tensor combine_op(const Tensor& rows, const Tensor& plan_rows, const Tensor& sources,
                  const OptionalTensor& weights, const OptionalTensor& add) {
  Call call("combine", "rows", rows);
  const Plan plan = plan_view(call, plan_rows, sources);
  const ConstMatrix values = expert_rows(call, rows);
  const auto scales = slot_values(call, "weights", weights, plan_rows);
  if (add) expect_tokens(call, "add", *add, plan_rows);
  const auto addend = add ? std::optional(call.floats("add", *add)) : std::nullopt;
  const Output out = call.empty(with_last(shape_of(plan_rows), values.cols), dtype_of(rows));
  combine(call.device(), values, plan, out.matrix, scales, addend);
  return out.tensor;
}

std::tuple<Tensor, Tensor> combine_backward_op(const Tensor& grad, const Tensor& rows,
                                               const Tensor& plan_rows, const Tensor& sources,
                                               const Tensor& weights, bool want_rows) {
  Call call("combine_backward", "rows", rows);
  const Plan plan = plan_view(call, plan_rows, sources);
  const ConstMatrix values = expert_rows(call, rows);
  const ConstMatrix tokens = call.floats("grad", grad);
  const ConstMatrix scales = call.floats("weights", weights);
  const Output grad_weights = call.empty(shape_of(weights), dtype_of(weights));
  const Output grad_rows =
      call.empty(std::array{want_rows ? values.rows : 0, values.cols}, dtype_of(rows));
  combine_backward(call.device(), tokens, values, plan, scales, grad_weights.matrix,
                   want_rows ? std::optional(grad_rows.matrix) : std::nullopt);
  return {grad_rows.tensor, grad_weights.tensor};
}

Tensor scatter_combine_op(const Tensor& rows, const Tensor& token_idx, const OptionalTensor& gates,
                          int64_t num_tokens, bool check) {
  Call call("scatter_combine", "rows", rows);
  const ConstMatrix values = expert_rows(call, rows);
  const ConstMatrix ids = call.column("token_idx", token_idx, false);
  const auto scales = gate_column(call, gates);
  call.expect_shape("token_idx", token_idx, std::array{values.rows}, "one id per row makes");
  if (gates) call.expect_shape("gates", *gates, std::array{values.rows}, "one per row makes");
  const Scratch scratch =
      call.scratch(scatter_combine_scratch_bytes(call.device(), values.rows, num_tokens));
  if (check) {
    expect_ids_up_to("scatter_combine", "token_idx", token_idx, num_tokens - 1,
                     "a token, or the skip marker -1");
  }
  const Output out = call.empty(std::array{num_tokens, values.cols}, dtype_of(rows));
  scatter_combine(call.device(), values, ids, out.matrix, scratch, scales);
  return out.tensor;
}

/// The gates get a gradient when `rows` is given.
std::tuple<Tensor, Tensor> scatter_combine_backward_op(const Tensor& grad, const Tensor& token_idx,
                                                       const OptionalTensor& gates,
                                                       const OptionalTensor& rows) {
  Call call("scatter_combine_backward", "grad", grad);
  const ConstMatrix tokens = call.floats("grad", grad);
  const ConstMatrix ids = call.column("token_idx", token_idx, false);
  const auto scales = gate_column(call, gates);
  const auto values = rows ? std::optional(expert_rows(call, *rows)) : std::nullopt;
  const Output grad_rows = call.empty(std::array{ids.rows, tokens.cols}, dtype_of(grad));
  const Output grad_gates =
      call.empty(std::array{rows ? ids.rows : 0}, dtype_of(gates.value_or(grad)));
  const Matrix column(grad_gates.matrix.data, grad_gates.matrix.dtype, ids.rows, 1);
  scatter_combine_backward(call.device(), tokens, ids, grad_rows.matrix, scales, values,
                           rows ? std::optional(column) : std::nullopt);
  return {grad_rows.tensor, grad_gates.tensor};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(
      library,
      {{"dispatch", "(Tensor x, Tensor plan_rows, Tensor sources, Tensor? weights) -> Tensor",
        boxed<dispatch_op>},
       {"dispatch_fp8",
        "(Tensor x, Tensor plan_rows, Tensor sources, int block, bool power_of_two) -> (Tensor, "
        "Tensor)",
        boxed<dispatch_fp8_op>},
       {"combine",
        "(Tensor rows, Tensor plan_rows, Tensor sources, Tensor? weights, Tensor? add) -> Tensor",
        boxed<combine_op>},
       {"combine_backward",
        "(Tensor grad, Tensor rows, Tensor plan_rows, Tensor sources, Tensor weights, "
        "bool want_rows) -> (Tensor, Tensor)",
        boxed<combine_backward_op>},
       {"scatter_combine",
        "(Tensor rows, Tensor token_idx, Tensor? gates, SymInt num_tokens, bool check) -> Tensor",
        boxed<scatter_combine_op>},
       {"scatter_combine_backward",
        "(Tensor grad, Tensor token_idx, Tensor? gates, Tensor? rows) -> (Tensor, Tensor)",
        boxed<scatter_combine_backward_op>}});
}

}  // namespace tokenyard::binding
