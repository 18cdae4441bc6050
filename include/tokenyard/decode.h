// This is the whole expert layer for a few tokens, as when a model generates text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/experts.h"
#include "tokenyard/matrix.h"

namespace tokenyard {

/// This says whether `decode` takes this batch, and is quicker for it than a plan and `expert_mlp`.
bool prefers_decode(const Device& device, int64_t num_tokens, int64_t k, const Experts& experts);

/// This is the scratch that `decode` needs for these shapes on this device.
size_t decode_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                            const Experts& experts);

/// out[t] gets the sum over j of weights[t, j] * down_e(activation(up_e(x[t]))), plus add[t], where
/// e = expert_ids[t, j]. An id outside [0, experts.count) is skipped.
///
/// Several slots of an expert share one read of its weights. The dtype is float16, bfloat16 or
/// float32. A token's result does not depend on the other tokens, except that with packed weights
/// on a GPU, their number chooses among kernels that add in different orders.
void decode(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
            const Experts& experts, Matrix out, Scratch scratch,
            std::optional<ConstMatrix> add = std::nullopt);

}  // namespace tokenyard
