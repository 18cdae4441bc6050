#include <array>
#include <tuple>

#include "operators.h"
#include "plans.h"
#include "tokenyard/detail/adapters.h"

namespace tokenyard::binding {
namespace {

void expect_size(const Call& call, Name name, int64_t value) {
  if (value < 0 || value > INT32_MAX)
    call.fail(name, " is ", value, ", but must be 0 to ", INT32_MAX);
}

std::tuple<Tensor, Tensor> plan_from_seats_op(const OptionalTensor& mask, const Tensor& dest_idx,
                                              int64_t num_rows) {
  Call call("colossalai", "dest_idx", dest_idx);
  call.expect_dimensions("dest_idx", dest_idx, 2);
  expect_size(call, "ec", num_rows);
  const auto seated = mask ? std::optional(call.integers("mask", *mask)) : std::nullopt;
  const ConstMatrix seats = call.integers("dest_idx", dest_idx);
  const Output rows = call.empty(std::array{seats.cols, seats.rows}, aoti_torch_dtype_int32());
  const Output sources = call.empty(std::array{num_rows}, aoti_torch_dtype_int32());
  detail::plan_from_seats(call.device(), seated, seats,
                          {seats.cols, seats.rows, rows.integers(), sources.integers()});
  return {rows.tensor, sources.tensor};
}

std::tuple<Tensor, Tensor> plan_from_chunks_op(const Tensor& sizes, const Tensor& order,
                                               int64_t num_rows) {
  Call call("sort_chunks", "split_sizes", sizes);
  expect_size(call, "the number of rows", num_rows);
  const Output rows = call.empty(std::array{num_rows, int64_t{1}}, aoti_torch_dtype_int32());
  const Output sources = call.empty(std::array{num_rows}, aoti_torch_dtype_int32());
  detail::plan_from_chunks(call.device(), call.integer_column("split_sizes", sizes),
                           call.integer_column("the order", order),
                           {num_rows, 1, rows.integers(), sources.integers()});
  return {rows.tensor, sources.tensor};
}

/// Weights are at least float32, so that their gradients are rounded only once they are summed.
Tensor pick_scores_op(const Tensor& scores, const Tensor& plan_rows, const Tensor& sources,
                      int64_t capacity) {
  Call call("colossalai", "logits", scores);
  const ConstMatrix values = call.floats("logits", scores);
  const Plan plan = plan_view(call, plan_rows, sources);
  const Output weights = call.empty(shape_of(plan_rows), wide_dtype(values.dtype));
  detail::pick_scores(call.device(), values, plan, capacity, weights.matrix);
  return weights.tensor;
}

Tensor place_scores_op(const Tensor& weights, const Tensor& plan_rows, const Tensor& sources,
                       int64_t capacity, int64_t num_experts, torch::headeronly::ScalarType dtype) {
  Call call("colossalai", "weights", weights);
  const ConstMatrix values = call.floats("weights", weights);
  const Plan plan = plan_view(call, plan_rows, sources);
  expect_size(call, "e", num_experts);
  const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
  const Output scores = call.empty(std::array{plan.num_tokens, num_experts}, code);
  detail::place_scores(call.device(), values, plan, capacity, scores.matrix);
  return scores.tensor;
}

Tensor cumsum_sub_one_op(const Tensor& mask) {
  Call call("cumsum_sub_one", "mask", mask);
  call.expect_dimensions("mask", mask, 2);
  const ConstMatrix values = call.integers("mask", mask);
  const Output out = call.empty(shape_of(mask), aoti_torch_dtype_int32());
  detail::cumsum_sub_one(
      call.device(), values, out.matrix,
      call.scratch(detail::cumsum_scratch_bytes(call.device(), values.rows, values.cols)));
  return out.tensor;
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(
      library,
      {{"plan_from_seats", "(Tensor? mask, Tensor dest_idx, SymInt num_rows) -> (Tensor, Tensor)",
        boxed<plan_from_seats_op>},
       {"plan_from_chunks", "(Tensor sizes, Tensor order, SymInt num_rows) -> (Tensor, Tensor)",
        boxed<plan_from_chunks_op>},
       {"pick_scores",
        "(Tensor scores, Tensor plan_rows, Tensor sources, SymInt capacity) -> Tensor",
        boxed<pick_scores_op>},
       {"place_scores",
        "(Tensor weights, Tensor plan_rows, Tensor sources, SymInt capacity, "
        "SymInt num_experts, ScalarType dtype) -> Tensor",
        boxed<place_scores_op>},
       {"cumsum_sub_one", "(Tensor mask) -> Tensor", boxed<cumsum_sub_one_op>}});
}

}  // namespace tokenyard::binding
