#include "tokenyard/movement.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {
namespace {

using detail::Check;
using detail::RowMap;

/// This checks optional floats, one per slot or row, and returns them or the absent matrix.
template <class View>
View values(const Check& check, Check::Name name, const std::optional<View>& given, int64_t rows,
            int64_t cols, Check::Name what) {
  if (!given) return {};
  check.floats(name, *given, rows, cols, what);
  return *given;
}

/// This checks that `out` can take `rows` rows like those of `in`.
void check_result(const Check& check, Check::Name name, const Matrix& out, int64_t rows,
                  Check::Name in_name, const ConstMatrix& in) {
  check.result(name, out, in.dtype, rows, in.cols, "with the input's width");
  check.apart(name, out, in_name, in);
}

void check_token_idx(const Check& check, const ConstMatrix& token_idx, int64_t num_rows) {
  check.integers("token_idx", token_idx, check.range("the number of rows", num_rows), 1,
                 "one id per row");
}

/// Integers move as bytes, so that back ends need kernels only for those and for floats.
template <class View>
View as_bytes_unless_float(View view) {
  return detail::is_float(view.dtype) ? view : detail::as_bytes(view);
}

void spread(const Device& device, const detail::SpreadJob& job) {
  if (job.out.rows * job.out.cols == 0 && job.dots.rows * job.dots.cols == 0) return;
  std::visit([&](const auto& on) { detail::backend::spread(on, job); }, device);
}

}  // namespace

void dispatch(const Device& device, ConstMatrix x, const Plan& plan, Matrix rows,
              std::optional<ConstMatrix> weights) {
  constexpr Check check("dispatch");
  const RowMap row_map = check.row_map(plan);
  check.input("x", x);
  if (weights) check.floats("x", x);
  check.shape("x", x, plan.num_tokens, x.cols, "one row per token of the plan");
  check_result(check, "rows", rows, row_map.num_rows, "x", x);
  if (!weights && plan.k == 1 && row_map.num_rows < plan.num_tokens / 2) {
    // Most tokens stay behind, so it is quicker to go by the rows.
    return spread(device, {.x = as_bytes_unless_float(x),
                           .row_map = {nullptr, nullptr, row_map.num_rows, 1, row_map.num_rows},
                           .token_idx = {row_map.sources, DType::kInt32, row_map.num_rows, 1},
                           .out = as_bytes_unless_float(rows)});
  }
  spread(device,
         {.x = as_bytes_unless_float(x),
          .row_map = row_map,
          .weights = values(check, "weights", weights, plan.num_tokens, plan.k, "one per slot"),
          .out = as_bytes_unless_float(rows)});
}

void combine(const Device& device, ConstMatrix rows, const Plan& plan, Matrix out,
             std::optional<ConstMatrix> weights, std::optional<ConstMatrix> add) {
  constexpr Check check("combine");
  const RowMap row_map = check.row_map(plan);
  check.floats("rows", rows, row_map.num_rows, rows.cols, "one per row of the plan");
  check_result(check, "out", out, plan.num_tokens, "rows", rows);
  const detail::ReduceJob job{
      .rows = rows,
      .weights = values(check, "weights", weights, plan.num_tokens, plan.k, "one per slot"),
      .add = values(check, "add", add, out.rows, out.cols, "like the result"),
      .out = out};
  if (out.rows * out.cols == 0) return;
  std::visit([&](const auto& on) { detail::backend::reduce(on, job, row_map); }, device);
}

void combine_backward(const Device& device, ConstMatrix grad, ConstMatrix rows, const Plan& plan,
                      ConstMatrix weights, Matrix grad_weights, std::optional<Matrix> grad_rows) {
  constexpr Check check("combine_backward");
  const RowMap row_map = check.row_map(plan);
  check.floats("rows", rows, row_map.num_rows, rows.cols, "one per row of the plan");
  check.dtype("grad", grad, rows.dtype);
  check.shape("grad", grad, plan.num_tokens, rows.cols, "one row per token of the plan");
  check.output("grad_weights", grad_weights);
  check.apart("grad_weights", grad_weights, "weights", weights);
  if (grad_rows) {
    check_result(check, "grad_rows", *grad_rows, rows.rows, "grad", grad);
    check.apart("grad_rows", *grad_rows, "rows", rows);
  }
  const auto per_slot = [&](Check::Name name, auto view) {
    return values(check, name, std::optional(view), plan.num_tokens, plan.k, "one per slot");
  };
  spread(device, {.x = grad,
                  .row_map = row_map,
                  .weights = per_slot("weights", weights),
                  .dot_with = rows,
                  .out = grad_rows.value_or(Matrix()),
                  .dots = per_slot("grad_weights", grad_weights)});
}

size_t scatter_combine_scratch_bytes(const Device& device, int64_t num_rows, int64_t num_tokens) {
  constexpr Check check("scatter_combine");
  const int32_t rows = check.range("the number of rows", num_rows);
  // One more key than tokens is needed, for the skipped rows.
  const int32_t tokens = check.range("num_tokens", num_tokens, 0, detail::kMaxIndex - 1);
  return std::visit(
      [&](const auto& on) { return detail::backend::scatter_bytes(on, rows, tokens); }, device);
}

void scatter_combine(const Device& device, ConstMatrix rows, ConstMatrix token_idx, Matrix out,
                     Scratch scratch, std::optional<ConstMatrix> gates) {
  constexpr Check check("scatter_combine");
  check.floats("rows", rows);
  check_token_idx(check, token_idx, rows.rows);
  check_result(check, "out", out, out.rows, "rows", rows);
  const detail::Arena arena =
      check.scratch(scratch, scatter_combine_scratch_bytes(device, rows.rows, out.rows));
  const detail::ReduceJob job{.rows = rows,
                              .weights = values(check, "gates", gates, rows.rows, 1, "one per row"),
                              .out = out};
  const detail::IdSequence tokens{token_idx, static_cast<int32_t>(out.rows), false};
  if (out.rows * out.cols == 0) return;
  std::visit([&](const auto& on) { detail::backend::scatter(on, job, tokens, arena); }, device);
}

void scatter_combine_backward(const Device& device, ConstMatrix grad, ConstMatrix token_idx,
                              Matrix grad_rows, std::optional<ConstMatrix> gates,
                              std::optional<ConstMatrix> rows, std::optional<Matrix> grad_gates) {
  constexpr Check check("scatter_combine_backward");
  check.floats("grad", grad);
  check.range("the number of tokens", grad.rows);
  check_token_idx(check, token_idx, token_idx.rows);
  const auto num_rows = static_cast<int32_t>(token_idx.rows);
  check_result(check, "grad_rows", grad_rows, num_rows, "grad", grad);
  if (rows.has_value() != grad_gates.has_value())
    check.fail("rows and grad_gates go together, but only one was given");
  if (rows && grad_gates) {
    check.dtype("rows", *rows, grad.dtype);
    check.apart("grad_rows", grad_rows, "rows", *rows);
    check.output("grad_gates", *grad_gates);
  }
  spread(device, {.x = grad,
                  .row_map = {nullptr, nullptr, num_rows, 1, num_rows},
                  .token_idx = token_idx,
                  .weights = values(check, "gates", gates, num_rows, 1, "one per row"),
                  .dot_with = values(check, "rows", rows, num_rows, grad.cols, "like grad_rows"),
                  .out = grad_rows,
                  .dots = values(check, "grad_gates", grad_gates, num_rows, 1, "one per row")});
}

}  // namespace tokenyard
