#include "tokenyard/plan.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {
namespace {

constexpr detail::Check kCheck("plan");
constexpr int64_t kMaxExperts = 65536;

}  // namespace

int64_t plan_num_rows(int64_t num_tokens, int64_t k, int64_t num_experts,
                      const PlanOptions& options) {
  const int64_t num_slots = kCheck.slots(num_tokens, k);
  kCheck.range("num_experts", num_experts, 1, kMaxExperts);
  const int64_t align = kCheck.range("align", options.align, 1);
  if (options.priority != Priority::kToken && options.priority != Priority::kChoice) {
    kCheck.fail("priority has the unknown value ", static_cast<int64_t>(options.priority));
  }
  if (options.capacity) {
    const int64_t segment = detail::round_up(kCheck.range("capacity", *options.capacity), align);
    return kCheck.range("the number of rows (num_experts times capacity)", num_experts * segment);
  }
  return kCheck.range("the number of rows (slots plus padding for align)",
                      detail::round_up(num_slots + num_experts * (align - 1), align));
}

size_t plan_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k, int64_t num_experts,
                          const PlanOptions& options) {
  plan_num_rows(num_tokens, k, num_experts, options);
  const auto num_slots = static_cast<int32_t>(num_tokens * k);
  return std::visit(
      [&](const auto& on) {
        return detail::backend::plan_bytes(on, num_slots, static_cast<int32_t>(num_experts));
      },
      device);
}

void plan(const Device& device, ConstMatrix expert_ids, int64_t num_experts, const Plan& out,
          Scratch scratch, const PlanOptions& options) {
  kCheck.integers("expert_ids", expert_ids);
  kCheck.shape("expert_ids", expert_ids, out.num_tokens, out.k, "the plan's tokens by its k");
  const int64_t num_rows = plan_num_rows(out.num_tokens, out.k, num_experts, options);
  kCheck.array("plan.rows", out.rows, out.num_tokens * out.k);
  kCheck.array("plan.sources", out.sources, num_rows);
  kCheck.array("plan.counts", out.counts, num_experts);
  kCheck.array("plan.offsets", out.offsets, num_experts + 1);
  kCheck.array("plan.demand", out.demand, num_experts);
  kCheck.apart("plan.rows", {out.rows.data(), DType::kInt32, out.num_tokens, out.k}, "expert_ids",
               expert_ids);
  const detail::Arena arena = kCheck.scratch(
      scratch, plan_scratch_bytes(device, out.num_tokens, out.k, num_experts, options));

  const detail::PlanJob job{
      .experts = {expert_ids, static_cast<int32_t>(num_experts),
                  options.priority == Priority::kChoice},
      .capacity = static_cast<int32_t>(options.capacity.value_or(-1)),
      .align = static_cast<int32_t>(options.align),
      .num_rows = static_cast<int32_t>(num_rows),
      .rows = out.rows.data(),
      .sources = out.sources.data(),
      .counts = out.counts.data(),
      .offsets = out.offsets.data(),
      .demand = out.demand.data(),
  };
  std::visit([&](const auto& on) { detail::backend::plan(on, job, arena); }, device);
}

}  // namespace tokenyard
