#include "operators.h"
#include "plans.h"
#include "tokenyard/detail/adapters.h"

namespace tokenyard::binding {
namespace {

std::tuple<Tensor, Tensor> plan_from_destinations_op(const OptionalTensor& mask,
                                                     const Tensor& dest_idx, int64_t num_rows) {
  Call call("colossalai", "dest_idx", dest_idx);
  call.expect_dimensions("dest_idx", dest_idx, 2);
  call.range("ec", num_rows);
  const auto kept = mask ? std::optional(call.integers("mask", *mask)) : std::nullopt;
  const ConstMatrix destinations = call.integers("dest_idx", dest_idx);
  const Output rows =
      call.empty(std::array{destinations.cols, destinations.rows}, aoti_torch_dtype_int32());
  const Output sources = call.empty(std::array{num_rows}, aoti_torch_dtype_int32());
  detail::plan_from_destinations(
      call.device(), kept, destinations,
      {destinations.cols, destinations.rows, rows.integers(), sources.integers()});
  return {rows.tensor, sources.tensor};
}

std::tuple<Tensor, Tensor> plan_from_chunks_op(const Tensor& sizes, const Tensor& order,
                                               int64_t num_rows) {
  Call call("sort_chunks", "split_sizes", sizes);
  call.range("the number of rows", num_rows);
  const Output rows = call.empty(std::array{num_rows, int64_t{1}}, aoti_torch_dtype_int32());
  const Output sources = call.empty(std::array{num_rows}, aoti_torch_dtype_int32());
  detail::plan_from_chunks(call.device(), call.column("split_sizes", sizes, false),
                           call.column("the order", order, false),
                           {num_rows, 1, rows.integers(), sources.integers()});
  return {rows.tensor, sources.tensor};
}

/// Weights are at least float32, so that their gradients are rounded only once they are summed.
Tensor pick_scores_op(const Tensor& scores, const Tensor& plan_rows, const Tensor& sources,
                      int64_t capacity) {
  Call call("colossalai", "logits", scores);
  const ConstMatrix values = call.floats("logits", scores);
  const Plan plan = plan_view(call, plan_rows, sources);
  const Output weights =
      call.empty(shape_of(plan_rows),
                 values.dtype == DType::kFloat64 ? dtype_of(scores) : aoti_torch_dtype_float32());
  detail::pick_scores(call.device(), values, plan, capacity, weights.matrix);
  return weights.tensor;
}

Tensor place_scores_op(const Tensor& weights, const Tensor& plan_rows, const Tensor& sources,
                       int64_t capacity, int64_t num_experts, ScalarType dtype) {
  Call call("colossalai", "weights", weights);
  const ConstMatrix values = call.floats("weights", weights);
  const Plan plan = plan_view(call, plan_rows, sources);
  call.range("e", num_experts);
  const Output scores = call.empty(std::array{plan.num_tokens, num_experts}, dtype_of(dtype));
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
  define(library,
         {{"plan_from_destinations",
           "(Tensor? mask, Tensor dest_idx, SymInt num_rows) -> (Tensor, Tensor)",
           boxed<plan_from_destinations_op>},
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
