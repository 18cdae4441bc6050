#include "tokenyard/detail/adapters.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard::detail {
namespace {

/// This checks `scores` and `weights`, in either direction. It skips rows beyond the last expert.
RowMap score_row_map(const Check& check, const ConstMatrix& scores, const ConstMatrix& weights,
                     const Plan& plan, int64_t capacity) {
  RowMap row_map = check.row_map(plan);
  check.floats("logits", scores, plan.num_tokens, scores.cols, "one row per token");
  check.floats("weights", weights, plan.num_tokens, plan.k, "one per slot");
  const int64_t num_experts = check.range("the number of experts", scores.cols);
  row_map.num_rows = check.range("the number of rows", num_experts * check.range("c", capacity));
  return row_map;
}

}  // namespace

void plan_from_destinations(const Device& device, std::optional<ConstMatrix> mask,
                            ConstMatrix dest_idx, const Plan& out) {
  constexpr Check check("colossalai");
  const RowMap row_map = check.row_map(out);
  if (mask) check.integers("mask", *mask, out.k, out.num_tokens, "k by tokens");
  check.integers("dest_idx", dest_idx, out.k, out.num_tokens, "k by tokens");
  const DestinationsJob job{mask.value_or(ConstMatrix()), dest_idx, row_map.num_rows,
                            out.rows.data(), out.sources.data()};
  std::visit([&](const auto& on) { backend::plan_from_destinations(on, job); }, device);
}

void plan_from_chunks(const Device& device, ConstMatrix sizes, ConstMatrix order, const Plan& out) {
  constexpr Check check("sort_chunks");
  const RowMap row_map = check.row_map(out);
  check.array("plan.rows", out.rows, row_map.num_rows);
  check.integers("split_sizes", sizes, check.range("the number of chunks", sizes.rows), 1,
                 "a column");
  check.integers("the order", order, sizes.rows, 1, "one place per chunk");
  const ChunksJob job{sizes, order, row_map.num_rows, out.rows.data(), out.sources.data()};
  std::visit([&](const auto& on) { backend::plan_from_chunks(on, job); }, device);
}

void pick_scores(const Device& device, ConstMatrix scores, const Plan& plan, int64_t capacity,
                 Matrix weights) {
  constexpr Check check("colossalai");
  check.output("weights", weights);
  const ScoresJob job{scores, weights, score_row_map(check, scores, weights, plan, capacity),
                      static_cast<int32_t>(capacity)};
  std::visit([&](const auto& on) { backend::pick_scores(on, job); }, device);
}

void place_scores(const Device& device, ConstMatrix weights, const Plan& plan, int64_t capacity,
                  Matrix scores) {
  constexpr Check check("colossalai");
  check.output("logits", scores);
  const ScoresJob job{weights, scores, score_row_map(check, scores, weights, plan, capacity),
                      static_cast<int32_t>(capacity)};
  std::visit([&](const auto& on) { backend::place_scores(on, job); }, device);
}

size_t cumsum_scratch_bytes(const Device& device, int64_t rows, int64_t cols) {
  constexpr Check check("cumsum_sub_one");
  check.range("the number of tokens", rows);
  check.range("the number of experts", cols);
  if (rows * cols == 0) return 0;
  return std::visit([&](const auto& on) { return backend::cumsum_bytes(on, rows, cols); }, device);
}

void cumsum_sub_one(const Device& device, ConstMatrix mask, Matrix out, Scratch scratch) {
  constexpr Check check("cumsum_sub_one");
  check.dtype("mask", mask, DType::kInt32);
  check.result("out", out, DType::kInt32, mask.rows, mask.cols, "like mask");
  const Arena arena = check.scratch(scratch, cumsum_scratch_bytes(device, mask.rows, mask.cols));
  if (out.rows * out.cols == 0) return;
  std::visit([&](const auto& on) { backend::cumsum(on, {mask, out, -1}, arena); }, device);
}

}  // namespace tokenyard::detail
