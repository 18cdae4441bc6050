// These move tokens [T, H] to expert-sorted rows [R, H] and back.
//
// Sums are kept in float32 (float64 for float64 rows), taken in a fixed order and rounded once, so
// results are the same on every run and for every thread count. Weights, gates and `add` may have
// any float dtype. Every element of an output is written. Outputs must not overlap inputs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard {

/// This writes rows[plan.rows[t, j]] = weights[t, j] * x[t]; padding rows become zeros. Without
/// weights it copies bits, of any dtype. Its gradient with respect to x is `combine`.
void dispatch(const Device& device, ConstMatrix x, const Plan& plan, Matrix rows,
              std::optional<ConstMatrix> weights = std::nullopt);

/// This writes out[t] = sum over j of weights[t, j] * rows[plan.rows[t, j]], plus add[t]. Padding
/// rows and the weights of skipped slots are never read.
void combine(const Device& device, ConstMatrix rows, const Plan& plan, Matrix out,
             std::optional<ConstMatrix> weights = std::nullopt,
             std::optional<ConstMatrix> add = std::nullopt);

/// This makes both gradients of `combine` in one pass: grad_weights[t, j] = dot(grad[t],
/// rows[plan.rows[t, j]]), 0 for a skipped slot, and, if wanted, grad_rows = dispatch(grad, plan,
/// weights).
void combine_backward(const Device& device, ConstMatrix grad, ConstMatrix rows, const Plan& plan,
                      ConstMatrix weights, Matrix grad_weights,
                      std::optional<Matrix> grad_rows = std::nullopt);

/// This is the scratch that `scatter_combine` needs for these shapes on this device.
size_t scatter_combine_scratch_bytes(const Device& device, int64_t num_rows, int64_t num_tokens);

/// out[t] gets the sum, in row order, of gates[r] * rows[r] over all r with token_idx[r] == t.
/// token_idx (int32 or int64) and gates are [R, 1]. An id outside [0, out.rows) is skipped.
void scatter_combine(const Device& device, ConstMatrix rows, ConstMatrix token_idx, Matrix out,
                     Scratch scratch, std::optional<ConstMatrix> gates = std::nullopt);

/// This writes the gradients of `scatter_combine`: grad_rows[r] = gates[r] * grad[token_idx[r]]
/// and, given the forward pass's `rows`, grad_gates[r] = dot(grad[token_idx[r]], rows[r]). Skipped
/// rows get zeros.
void scatter_combine_backward(const Device& device, ConstMatrix grad, ConstMatrix token_idx,
                              Matrix grad_rows, std::optional<ConstMatrix> gates = std::nullopt,
                              std::optional<ConstMatrix> rows = std::nullopt,
                              std::optional<Matrix> grad_gates = std::nullopt);

}  // namespace tokenyard
