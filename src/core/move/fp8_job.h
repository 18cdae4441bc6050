// dispatch_fp8's checked arguments, and the rule for a scale that all back ends share.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/move/jobs.h"

namespace tokenyard::detail {

struct SpreadFp8Job {
  ConstMatrix x;
  Routes routes;
  Matrix codes;
  Matrix scales;  // [blocks, R]
  int32_t block;
  bool power_of_two;

  /// `amax` is the bits of a block's largest magnitude. As integers, these put NaN above infinity.
  [[nodiscard]] TOKENYARD_INLINE float scale(uint32_t amax) const {
    constexpr uint32_t kExponent = 0x7f800000;
    constexpr float kLeastAmax = 1e-4F;
    constexpr float kLargestCode = 448;
    float value = 0;
    memcpy(&value, &amax, sizeof(value));
    if (amax >= kExponent) return value;
    value = greater(value, kLeastAmax) / kLargestCode;
    if (!power_of_two) return value;
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof(bits));
    bits = (bits + 0x7fffff) & kExponent;
    memcpy(&value, &bits, sizeof(value));
    return value;
  }
};

}  // namespace tokenyard::detail
