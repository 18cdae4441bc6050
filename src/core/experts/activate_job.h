// Checked arguments of the kernels between an expert's GEMMs. An absent matrix has null data.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/experts/formulas.h"
#include "core/plan/jobs.h"
#include "core/sigmoid.h"

namespace tokenyard::detail {

template <class S>
struct ScalarMath {
  using Value = S;
  using Scalar = S;

  TOKENYARD_INLINE static S sigmoid(S x) { return detail::sigmoid(x); }

  TOKENYARD_INLINE static void normal(S x, S& cdf, S& pdf) {
    cdf = (1 + std::erf(x * static_cast<S>(0.7071067811865476))) / 2;
    pdf = std::exp(x * x / -2) * static_cast<S>(0.3989422804014327);
  }
};

/// Forward, `out` is the activation. Backward, it is that times the row's weight.
struct ActivateJob {
  ConstMatrix pre;
  ConstMatrix bias;
  const int32_t* experts;
  Routes routes;
  Activation activation;
  Matrix out;
  ConstMatrix grad = {};
  ConstMatrix weights = {};
  Matrix grad_pre = {};
  Matrix grad_weights = {};

  /// A row's slot, or -1 for padding.
  [[nodiscard]] TOKENYARD_INLINE int32_t slot(int32_t row) const {
    return routes.is_padding(row) ? -1 : routes.sources[row];
  }

  /// Whether no row will write this slot's gradient.
  [[nodiscard]] TOKENYARD_INLINE bool is_unseated(int32_t slot) const {
    const int32_t row = checked_index(routes.rows[slot], routes.num_rows);
    return row < 0 || routes.sources[row] != slot;
  }

  /// Null if there is none.
  [[nodiscard]] TOKENYARD_INLINE const void* bias_of(int32_t row) const {
    const int32_t expert =
        bias.data != nullptr ? checked_index(experts[row], static_cast<int32_t>(bias.rows)) : -1;
    return expert < 0 ? nullptr : address_of(bias, expert);
  }
};

}  // namespace tokenyard::detail
