// The whole expert layer for a few tokens, as when a model generates text.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard {

/// One linear layer of every expert.
struct ExpertLinear {
  /// Expert 0's weight: [out, in], or [in, out] if `transposed`.
  ConstMatrix weight;
  /// Elements from one expert's weight to the next.
  int64_t expert_stride = 0;
  bool transposed = false;
  /// [E, out]
  std::optional<ConstMatrix> bias = std::nullopt;
};

/// All weights and biases have the tokens' dtype: float16, bfloat16 or float32.
struct Experts {
  int64_t count = 0;
  ExpertLinear up;    ///< H to 2I, or to I if ungated
  ExpertLinear down;  ///< I to H
  Activation activation = {};
};

/// The scratch that `decode` needs for these shapes on this device.
size_t decode_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                            const Experts& experts);

/// out[t] = the sum over j of weights[t, j] * down_e(activation(up_e(x[t]))), plus add[t], where
/// e = expert_ids[t, j]. An id outside [0, experts.count) is skipped.
///
/// Up to eight slots of an expert share one read of its weights. Beyond a few slots per expert, a
/// plan and a GEMM library are faster. A token's result does not depend on the other tokens.
void decode(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
            const Experts& experts, Matrix out, Scratch scratch,
            std::optional<ConstMatrix> add = std::nullopt);

}  // namespace tokenyard
