#pragma once

#include "core/common.h"
#include "core/formats/packed.h"
#include "tokenyard/lora.h"

namespace tokenyard::detail {

/// Hopper's packed GEMM gives each of four lanes one word of codes, and reads its pairs where they
/// lie. So the inputs must follow: the p-th pair of word q meets the places 8p + 2q and the next.
struct KOrder {
  /// This is 0 for the natural order. A pair is two neighbouring bytes, or two nibbles four apart.
  int codes_per_byte = 0;

  bool operator==(const KOrder&) const = default;

  [[nodiscard]] TOKENYARD_INLINE int32_t place(int32_t col) const {
    if (codes_per_byte == 2) return (col & ~31) | (col & 3) << 3 | (col >> 2 & 7);
    return codes_per_byte == 1 ? (col & ~14) | (col & 2) << 2 | (col >> 1 & 6) : col;
  }
  [[nodiscard]] TOKENYARD_INLINE int32_t column(int32_t at) const {
    if (codes_per_byte == 2) return (at & ~31) | (at & 7) << 2 | (at >> 3 & 3);
    return codes_per_byte == 1 ? (at & ~14) | (at & 6) << 1 | (at >> 2 & 2) : at;
  }
};

/// A Linear is a checked ExpertLinear, as kernels take it. An absent bias has null data.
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
  Entries entries = {};

  [[nodiscard]] TOKENYARD_INLINE int64_t inputs() const {
    return transposed ? weight.rows : weight.cols;
  }
  [[nodiscard]] TOKENYARD_INLINE int64_t outputs() const {
    return transposed ? weight.cols : weight.rows;
  }

  /// This is one expert's weight, as it is stored.
  [[nodiscard]] TOKENYARD_INLINE ConstMatrix of(int32_t expert) const {
    return {address_of(weight, 0, entries.of(expert) * expert_stride), weight.dtype, weight.rows,
            weight.cols, weight.stride};
  }

  /// This is the same map with its packed weight's values at `data`.
  [[nodiscard]] Linear dequantized(const void* data) const {
    const ConstMatrix values(data, weight.dtype, packed.rows, packed.cols);
    return {values, packed.values(), transposed, bias, {}, allows_tf32};
  }

  /// The map from this one's outputs' gradients to its inputs'.
  [[nodiscard]] Linear adjoint() const {
    return {weight, expert_stride, !transposed, {}, packed, allows_tf32, {}, entries};
  }
};

}  // namespace tokenyard::detail
