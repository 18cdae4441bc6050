#pragma once

#include <cstdint>

#include "core/common.h"
#include "core/formats/packed.h"

namespace tokenyard::detail {

/// A checked ExpertLinear, as kernels take it. An absent bias has null data.
struct Linear {
  ConstMatrix weight;
  int64_t expert_stride = 0;
  bool transposed = false;
  ConstMatrix bias;
  /// If present, `weight` has no data. Only an adjoint is then transposed.
  Packed packed = {};

  [[nodiscard]] TOKENYARD_INLINE int64_t inputs() const {
    return transposed ? weight.rows : weight.cols;
  }
  [[nodiscard]] TOKENYARD_INLINE int64_t outputs() const {
    return transposed ? weight.cols : weight.rows;
  }

  /// One expert's weight, as it is stored.
  [[nodiscard]] TOKENYARD_INLINE ConstMatrix of(int32_t expert) const {
    return {address_of(weight, 0, expert * expert_stride), weight.dtype, weight.rows, weight.cols,
            weight.stride};
  }

  /// The map from this one's outputs' gradients to its inputs'.
  [[nodiscard]] Linear adjoint() const { return {weight, expert_stride, !transposed, {}, packed}; }
};

}  // namespace tokenyard::detail
