#include "plans.h"

#include <torch/csrc/stable/ops.h>

#include "operators.h"

namespace tokenyard::binding {
namespace {

PlanOptions options_of(Call& call, const Tensor& slots, int64_t capacity, bool by_choice,
                       const OptionalTensor& priority, int64_t align) {
  return {.capacity = capacity == -1 ? std::nullopt : std::optional(capacity),
          .priority = by_choice ? Priority::kChoice : Priority::kToken,
          .align = align,
          .priorities = slot_values(call, "priority", priority, slots)};
}

/// The slots are counted before they are viewed, since a view may have to copy them.
constexpr Name kSlots = "the number of slots (tokens times k)";

/// This allocates a plan, and has fill(plan) fill it.
template <class Fill>
PlanTensors make_plan(const Call& call, Shape slots, int64_t num_experts, int64_t num_rows,
                      Fill fill) {
  const int32_t int32 = aoti_torch_dtype_int32();
  const Output rows = call.empty(slots, int32);
  const Output sources = call.empty(std::array{num_rows}, int32);
  const Output counts = call.empty(std::array{num_experts}, int32);
  const Output offsets = call.empty(std::array{num_experts + 1}, int32);
  const Output demand = call.empty(std::array{num_experts}, int32);
  fill(Plan{rows.matrix.rows, rows.matrix.cols, rows.integers(), sources.integers(),
            counts.integers(), offsets.integers(), demand.integers()});
  return {rows.tensor, sources.tensor, counts.tensor, offsets.tensor, demand.tensor};
}

PlanTensors plan_op(const Tensor& expert_ids, int64_t num_experts, int64_t capacity, bool by_choice,
                    const OptionalTensor& priority, int64_t align, bool check) {
  Call call("plan", "expert_ids", expert_ids);
  call.range(kSlots, expert_ids.numel());
  const ConstMatrix ids = call.integers("expert_ids", expert_ids);
  const PlanOptions options = options_of(call, expert_ids, capacity, by_choice, priority, align);
  if (check) {
    expect_ids_up_to("plan", "expert_ids", expert_ids, num_experts,
                     "an expert, or the skip marker -1 or num_experts");
  }
  return plan_ids(call, expert_ids, ids, num_experts, options);
}

PlanTensors plan_from_mask_op(const Tensor& mask, int64_t num_rows, int64_t capacity,
                              const OptionalTensor& priority, int64_t align) {
  Call call("plan_from_mask", "mask", mask);
  call.range(kSlots, mask.numel());
  const ConstMatrix routed = call.matrix("mask", mask);
  const PlanOptions options = options_of(call, mask, capacity, false, priority, align);
  const int64_t total = plan_from_mask_num_rows(
      routed.rows, routed.cols, num_rows == -1 ? std::nullopt : std::optional(num_rows), options);
  const Scratch scratch =
      call.scratch(plan_from_mask_scratch_bytes(call.device(), routed.rows, routed.cols, options));
  return make_plan(call, shape_of(mask), routed.cols, total, [&](const Plan& out) {
    plan_from_mask(call.device(), routed, out, scratch, options);
  });
}

}  // namespace

PlanTensors plan_ids(Call& call, const Tensor& expert_ids, const ConstMatrix& ids,
                     int64_t num_experts, const PlanOptions& options) {
  const int64_t num_rows = plan_num_rows(ids.rows, ids.cols, num_experts, options);
  const Scratch scratch =
      call.scratch(plan_scratch_bytes(call.device(), ids.rows, ids.cols, num_experts, options));
  return make_plan(call, shape_of(expert_ids), num_experts, num_rows, [&](const Plan& out) {
    if (!call.is_dry()) plan(call.device(), ids, num_experts, out, scratch, options);
  });
}

Plan plan_view(Call& call, const Tensor& rows, const Tensor& sources) {
  call.expect_dimensions("plan.sources", sources, 1);
  Plan view{.rows = call.array("plan.rows", rows), .sources = call.array("plan.sources", sources)};
  const Shape slots = shape_of(rows);
  view.num_tokens = count_of(leading(slots));
  view.k = slots.back();
  return view;
}

void expect_tokens(const Call& call, Name name, const Tensor& tensor, const Tensor& plan_rows) {
  if (have_same_tokens(tensor, plan_rows)) return;
  call.fail(name, " has shape ", shape_of(tensor), ", but the plan has ",
            leading(shape_of(plan_rows)), " tokens");
}

std::optional<ConstMatrix> slot_values(Call& call, Name name, const OptionalTensor& values,
                                       const Tensor& plan_rows) {
  if (!values) return std::nullopt;
  call.expect_shape(name, *values, shape_of(plan_rows), "the plan's slots have shape");
  return call.floats(name, *values);
}

void expect_ids_up_to(Name op, Name name, const Tensor& ids, int64_t highest, Name allowed) {
  const Tensor host = torch::stable::contiguous(
      torch::stable::to(ids, torch::headeronly::ScalarType::Long, std::nullopt,
                        torch::stable::Device(torch::headeronly::DeviceType::CPU)));
  const std::span values(static_cast<const int64_t*>(host.const_data_ptr()), host.numel());
  const auto bad =
      std::ranges::find_if(values, [&](int64_t id) { return id < -1 || id > highest; });
  if (bad == values.end()) return;
  const Shape shape = shape_of(ids);
  std::vector<int64_t> index(shape.size());
  int64_t rest = bad - values.begin();
  for (size_t i = shape.size(); i-- > 0; rest /= shape[i]) index[i] = rest % shape[i];
  throw std::out_of_range(detail::message(op, name, Shape(index), " is ", *bad,
                                          ", but must be -1 to ", highest, ": ", allowed));
}

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(
      library,
      {{"plan",
        "(Tensor expert_ids, SymInt num_experts, SymInt capacity, bool by_choice, "
        "Tensor? priority, SymInt align, bool check) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
        boxed<plan_op>},
       {"plan_from_mask",
        "(Tensor mask, SymInt num_rows, SymInt capacity, Tensor? priority, SymInt align) -> "
        "(Tensor, Tensor, Tensor, Tensor, Tensor)",
        boxed<plan_from_mask_op>}});
}

}  // namespace tokenyard::binding
