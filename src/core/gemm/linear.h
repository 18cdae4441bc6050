#pragma once

#include "core/common.h"
#include "core/formats/packed.h"
#include "tokenyard/lora.h"

namespace tokenyard::detail {

/// A checked ExpertLinear, as kernels take it. An absent bias has null data.
struct Linear {
  ConstMatrix weight = {};
  int64_t expert_stride = 0;
  bool transposed = false;
  ConstMatrix bias = {};
  /// If present, `weight` has no data. Only an adjoint is then transposed.
  Packed packed = {};
  bool allows_tf32 = false;
  /// Its rank is 0 if there is none.
  LoRA lora = {};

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

  /// This is the same map with its packed weight's values at `data`.
  [[nodiscard]] Linear dequantized(const void* data) const {
    const ConstMatrix values(data, weight.dtype, packed.rows, packed.cols);
    return {values, packed.values(), transposed, bias, {}, allows_tf32};
  }

  /// The map from this one's outputs' gradients to its inputs'.
  [[nodiscard]] Linear adjoint() const {
    return {weight, expert_stride, !transposed, {}, packed, allows_tf32};
  }
};

}  // namespace tokenyard::detail
