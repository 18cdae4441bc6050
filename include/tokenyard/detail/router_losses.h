// `nn.MoE` takes its balance loss and z-loss from here. This is private, and may change in any
// release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/route.h"

namespace tokenyard::detail {

struct RouterLogits {
  /// These are [T, E] floats.
  ConstMatrix logits;
  Score score;
  /// These [T, 1] bytes are 0 for padding, whose logits are never read.
  std::optional<ConstMatrix> mask;
};

/// There is one of these for each loss. They are float64 if the logits are, and otherwise float32.
template <class View>
struct Losses {
  View balance;
  View z;
};

size_t router_losses_scratch_bytes(const ConstMatrix& logits);

/// This writes both losses [1, 1], as means over the real tokens. The int32 `demand` is [1, E].
/// The backward pass needs `factors`: [1, E] of each expert's share in a token's scores, and [1, 1]
/// of a token's z term.
void router_losses(const Device& device, const RouterLogits& router, ConstMatrix demand,
                   const Losses<Matrix>& out, const Losses<Matrix>& factors, Scratch scratch);

void router_losses_backward(const Device& device, const RouterLogits& router,
                            const Losses<ConstMatrix>& grads, const Losses<ConstMatrix>& factors,
                            Matrix grad_logits);

}  // namespace tokenyard::detail
