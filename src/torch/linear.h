// Both `expert_mlp` and `grouped_linear` check and view their weights and gradients this way.
#pragma once

#include "arguments.h"

namespace tokenyard::binding {

// These check shapes, dtypes and devices, and read no data, so one set of words serves every
// kernel. With `autocasts`, the tensors that meet in a GEMM are yet to be converted.

/// Unless `is_fused`, a function of the caller's stands in for the activation.
void check_layer(const LayerArguments& given, bool autocasts, bool is_fused = true);
void check_linear(const GroupedLinearArguments& given, bool autocasts);

/// `dtype` is that of the rows, which a packed weight's values take.
ExpertLinear linear_of(Call& call, Name name, const LinearArguments& given, DType dtype,
                       bool allow_tf32);
const detail::CachedWeight* cached_weight(const Call& call, Name name, const Tensor& ticket);
Plan plan_of(Call& call, const PlanArguments& given);

/// This allocates the gradients of the arguments at the `wanted` places of an operator's schema.
class Gradients {
 public:
  Gradients(const Call& call, auto& record, const std::vector<int64_t>& wanted) : call_(call) {
    int64_t place = 0;
    record.visit([&](Name, const auto& field, Name = "") {
      if (std::ranges::count(wanted, place++) > 0) fields_.push_back(&field);
    });
    tensors.resize(fields_.size());
  }

  std::optional<Matrix> of(const Tensor& field) { return make(&field, field); }
  LinearGradients of(const LinearArguments& given, const ExpertLinear& linear);

  /// These are in the order of their places.
  std::vector<Tensor> tensors;

 private:
  std::optional<Matrix> make(const void* field, const OptionalTensor& like,
                             bool transposed = false);

  const Call& call_;
  std::vector<const void*> fields_;
};

}  // namespace tokenyard::binding
