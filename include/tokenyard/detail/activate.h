// The passes around another library's grouped GEMM. Private: they may change in any release.
#pragma once

#include <cstdint>
#include <span>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard::detail {

/// out = activation(pre) times each row's weight. Padding rows are never read, and become zeros.
void activate(const Device& device, ConstMatrix pre, const Plan& plan, ConstMatrix weights,
              const Activation& activation, Matrix out);

/// Its gradients. That of a slot without a row is 0.
void activate_backward(const Device& device, ConstMatrix grad, ConstMatrix pre, const Plan& plan,
                       ConstMatrix weights, const Activation& activation, Matrix grad_pre,
                       Matrix grad_weights);

/// Zeroes row e of `per_expert` for each expert e whose segment is empty.
void zero_empty_experts(const Device& device, std::span<const int32_t> offsets, Matrix per_expert);

}  // namespace tokenyard::detail
