// These passes go around another library's grouped GEMM. They are private, and may change.
#pragma once

#include <cstdint>
#include <span>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard::detail {

/// This writes out = activation(pre) times each row's weight. Padding rows are never read, and
/// become zeros.
void activate(const Device& device, ConstMatrix pre, const Plan& plan, ConstMatrix weights,
              const Activation& activation, Matrix out);

/// This writes its gradients. That of a slot without a row is 0.
void activate_backward(const Device& device, ConstMatrix grad, ConstMatrix pre, const Plan& plan,
                       ConstMatrix weights, const Activation& activation, Matrix grad_pre,
                       Matrix grad_weights);

/// This zeroes row e of `per_expert` for each expert e whose segment is empty.
void zero_empty_experts(const Device& device, std::span<const int32_t> offsets, Matrix per_expert);

}  // namespace tokenyard::detail
