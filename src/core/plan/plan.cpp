#include "tokenyard/plan.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {
namespace {

using detail::Arena;
using detail::Check;
using detail::PlanJob;
namespace backend = detail::backend;

constexpr Check kFromIds("plan");
constexpr Check kFromMask("plan_from_mask");
constexpr int64_t kMaxExperts = 65536;

int64_t count_rows(const Check& check, int64_t num_tokens, int64_t k, int64_t num_experts,
                   const PlanOptions& options) {
  const int64_t num_slots = check.slots(num_tokens, k);
  check.range("num_experts", num_experts, 1, kMaxExperts);
  const int64_t align = check.range("align", options.align, 1);
  if (options.priority > Priority::kChoice)
    check.fail("priority has the unknown value ", static_cast<int64_t>(options.priority));
  if (options.priorities && options.priority != Priority::kToken)
    check.fail("priorities keep slots in token order, so priority cannot be kChoice");
  if (options.capacity) {
    const int64_t segment = detail::round_up(check.range("capacity", *options.capacity), align);
    return check.range("the number of rows (num_experts times capacity)", num_experts * segment);
  }
  return check.range("the number of rows (slots plus padding for align)",
                     detail::round_up(num_slots + num_experts * (align - 1), align));
}

/// To drop by priority, slots first queue up by expert, in a plan without capacity or padding.
struct Queues {
  int32_t* slots;
  int32_t* starts;

  Queues(Arena& arena, int64_t num_slots, int64_t num_experts)
      : slots(arena.take<int32_t>(num_slots)), starts(arena.take<int32_t>(num_experts + 1)) {}
};

bool drops_by_priority(const PlanOptions& options) {
  return options.capacity && options.priorities;
}

/// This is a whole plan's scratch. Dropping by priority uses the sort's again.
size_t scratch_bytes(const Device& device, int64_t num_slots, int64_t num_experts,
                     const PlanOptions& options, size_t sort_bytes) {
  if (!drops_by_priority(options)) return sort_bytes;
  const auto keep_bytes = [&](const auto& on) {
    return backend::keep_bytes(on, static_cast<int32_t>(num_slots));
  };
  return detail::layout_bytes<Queues>(num_slots, num_experts) +
         detail::greater(sort_bytes, std::visit(keep_bytes, device));
}

/// This checks what both kinds of plan share. `slots` is the ids or the mask.
PlanJob job_of(const Check& check, Check::Name name, const ConstMatrix& slots, int64_t num_experts,
               int64_t num_rows, const Plan& out, const PlanOptions& options) {
  check.array("plan.rows", out.rows, out.num_tokens * out.k);
  check.array("plan.sources", out.sources, num_rows);
  check.array("plan.counts", out.counts, num_experts);
  check.array("plan.offsets", out.offsets, num_experts + 1);
  check.array("plan.demand", out.demand, num_experts);
  check.apart("plan.rows", {out.rows.data(), DType::kInt32, out.num_tokens, out.k}, name, slots);
  if (options.priorities)
    check.floats("priority", *options.priorities, out.num_tokens, out.k, "one per slot");
  return {
      .experts = {slots, static_cast<int32_t>(num_experts), options.priority == Priority::kChoice},
      .capacity = static_cast<int32_t>(options.capacity.value_or(-1)),
      .align = static_cast<int32_t>(options.align),
      .num_rows = static_cast<int32_t>(num_rows),
      .rows = out.rows.data(),
      .sources = out.sources.data(),
      .counts = out.counts.data(),
      .offsets = out.offsets.data(),
      .demand = out.demand.data()};
}

/// sort(on, job, arena) is the back end's way to make a plan without priorities.
template <class Sort>
void run(const Device& device, const PlanJob& job, const PlanOptions& options, Arena arena,
         Sort sort) {
  std::visit(
      [&](const auto& on) {
        if (!options.capacity || !options.priorities) return sort(on, job, arena);
        const Queues queues(arena, job.experts.size(), job.experts.limit);
        sort(on,
             {job.experts, -1, 1, job.experts.size(), job.rows, queues.slots, job.counts,
              queues.starts, job.demand},
             arena);
        backend::keep_best(on, {job, *options.priorities, queues.slots, queues.starts}, arena);
      },
      device);
}

}  // namespace

int64_t plan_num_rows(int64_t num_tokens, int64_t k, int64_t num_experts,
                      const PlanOptions& options) {
  return count_rows(kFromIds, num_tokens, k, num_experts, options);
}

size_t plan_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k, int64_t num_experts,
                          const PlanOptions& options) {
  plan_num_rows(num_tokens, k, num_experts, options);
  const auto num_slots = static_cast<int32_t>(num_tokens * k);
  const auto experts = static_cast<int32_t>(num_experts);
  const auto sort_bytes = [&](const auto& on) {
    return backend::plan_bytes(on, num_slots, experts);
  };
  return scratch_bytes(device, num_slots, experts, options, std::visit(sort_bytes, device));
}

void plan(const Device& device, ConstMatrix expert_ids, int64_t num_experts, const Plan& out,
          Scratch scratch, const PlanOptions& options) {
  kFromIds.integers("expert_ids", expert_ids, out.num_tokens, out.k, "the plan's tokens by its k");
  const int64_t num_rows = plan_num_rows(out.num_tokens, out.k, num_experts, options);
  const PlanJob job =
      job_of(kFromIds, "expert_ids", expert_ids, num_experts, num_rows, out, options);
  const size_t needed = plan_scratch_bytes(device, out.num_tokens, out.k, num_experts, options);
  run(device, job, options, kFromIds.scratch(scratch, needed),
      [](const auto& on, const PlanJob& sorted, Arena arena) { backend::plan(on, sorted, arena); });
}

int64_t plan_from_mask_num_rows(int64_t num_tokens, int64_t num_experts,
                                std::optional<int64_t> num_rows, const PlanOptions& options) {
  if (num_rows.has_value() == options.capacity.has_value()) {
    kFromMask.fail("needs exactly one of num_rows and capacity, but got ",
                   num_rows ? "both" : "neither");
  }
  const int64_t most = count_rows(kFromMask, num_tokens, num_experts, num_experts, options);
  return num_rows ? kFromMask.range("num_rows", *num_rows) : most;
}

size_t plan_from_mask_scratch_bytes(const Device& device, int64_t num_tokens, int64_t num_experts,
                                    const PlanOptions& options) {
  count_rows(kFromMask, num_tokens, num_experts, num_experts, options);
  const auto tokens = static_cast<int32_t>(num_tokens);
  const auto experts = static_cast<int32_t>(num_experts);
  const auto sort_bytes = [&](const auto& on) {
    return tokens > 0 ? backend::mask_plan_bytes(on, tokens, experts)
                      : backend::plan_bytes(on, 0, experts);
  };
  return scratch_bytes(device, num_tokens * num_experts, experts, options,
                       std::visit(sort_bytes, device));
}

void plan_from_mask(const Device& device, ConstMatrix mask, const Plan& out, Scratch scratch,
                    const PlanOptions& options) {
  kFromMask.input("mask", mask);
  kFromMask.shape("mask", mask, out.num_tokens, out.k, "the plan's tokens by its k");
  const auto given = options.capacity ? std::nullopt : std::optional(std::ssize(out.sources));
  const int64_t num_rows = plan_from_mask_num_rows(mask.rows, mask.cols, given, options);
  const PlanJob job = job_of(kFromMask, "mask", mask, mask.cols, num_rows, out, options);
  const size_t needed = plan_from_mask_scratch_bytes(device, mask.rows, mask.cols, options);
  run(device, job, options, kFromMask.scratch(scratch, needed),
      [&](const auto& on, const PlanJob& sorted, Arena arena) {
        mask.rows > 0 ? backend::mask_plan(on, sorted, arena) : backend::plan(on, sorted, arena);
      });
}

}  // namespace tokenyard
