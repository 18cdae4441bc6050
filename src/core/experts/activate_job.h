// Checked arguments of the activation as a pass of its own.
#pragma once

#include <cstdint>

#include "core/plan/jobs.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

/// Forward, it writes `out`. Backward, it reads `grad` and writes the last two.
struct ActivateJob {
  ConstMatrix pre;
  ConstMatrix weights;
  Routes routes;
  Activation activation;
  int64_t width;
  Matrix out = {};
  ConstMatrix grad = {};
  Matrix grad_pre = {};
  Matrix grad_weights = {};

  /// A row's slot, or -1 for padding.
  [[nodiscard]] TOKENYARD_INLINE int32_t slot(int32_t row) const {
    return routes.is_padding(row) ? -1 : routes.sources[row];
  }
};

}  // namespace tokenyard::detail
