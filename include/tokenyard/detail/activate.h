// The kernels between an expert's two GEMMs. Private: they may change in any release.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard::detail {

/// A bias [E, width] in the rows' dtype, and each row's expert.
struct RowBias {
  ConstMatrix values;
  std::span<const int32_t> experts;
};

/// out = activation(pre + bias), or just pre + bias without one. Padding rows are never read, and
/// become zeros.
void activate(const Device& device, ConstMatrix pre, const Plan& plan,
              const std::optional<Activation>& activation, const std::optional<RowBias>& bias,
              Matrix out);

struct ActivationGradients {
  Matrix pre;      ///< the gradient of `pre`
  Matrix weights;  ///< that of the routing weights, 0 for a slot without a row
  Matrix scaled;   ///< each activated row times its weight, which may overwrite `grad`
};

/// The backward pass of weights * activation(pre + bias), whose result has the gradient `grad`.
void activate_backward(const Device& device, ConstMatrix grad, ConstMatrix pre, const Plan& plan,
                       ConstMatrix weights, const Activation& activation,
                       const std::optional<RowBias>& bias, const ActivationGradients& out);

/// Zeroes row e of `per_expert` for each expert e whose segment is empty.
void zero_empty_experts(const Device& device, std::span<const int32_t> offsets, Matrix per_expert);

}  // namespace tokenyard::detail
