// These handle plans and ids as operators receive them.
#pragma once

#include "call.h"

namespace tokenyard::binding {

/// These are its rows, sources, counts, offsets and demand.
using PlanTensors = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

/// `ids` is the view of `expert_ids`.
PlanTensors plan_ids(Call& call, const Tensor& expert_ids, const ConstMatrix& ids,
                     int64_t num_experts, const PlanOptions& options);

/// This sees the two arrays that dispatch and combine read.
Plan plan_view(Call& call, const Tensor& rows, const Tensor& sources);

/// This checks that `tensor` has the plan's tokens. Either side may have flattened them.
void expect_tokens(const Call& call, Name name, const Tensor& tensor, const Tensor& plan_rows);

/// This sees optional floats with one value per slot.
std::optional<ConstMatrix> slot_values(Call& call, Name name, const OptionalTensor& values,
                                       const Tensor& plan_rows);

/// This waits for the device, and throws std::out_of_range for the first id outside [-1, highest].
/// `allowed` says which ids are.
void expect_ids_up_to(Name op, Name name, const Tensor& ids, int64_t highest, Name allowed);

}  // namespace tokenyard::binding
