// These are the loops of dispatch_fp8. kernels.h says what each one does.
#pragma once

#include "cpu/simd/vector.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

inline uint32_t largest_magnitude(const float* values, int count) {
  Ints lanes{};
  for (int first = 0; first < count; first += kLanes) {
    const Ints size = load<Ints>(values + first) & 0x7fffffff;
    lanes = size > lanes ? size : lanes;
  }
  int32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = lanes[lane] > largest ? lanes[lane] : largest;
  return static_cast<uint32_t>(largest);
}

inline void to_e4m3(const float* values, float factor, uint8_t* codes, int count) {
  using LaneBytes [[gnu::vector_size(kLanes)]] = uint8_t;
  constexpr int32_t kLargest = 0x43e00000;  // These are the bits of 448.
  constexpr int32_t kLeastNormal = 121 << 23;
  for (int first = 0; first < count; first += kLanes) {
    const auto bits = cast_bits<Ints>(load<Floats>(values + first) * factor);
    const Ints size = bits & 0x7fffffff;
    const Ints capped = size < kLargest ? size : Ints{} + kLargest;
    // Near 2^14, floats are 2^-9 apart like subnormal codes, so this addition does the rounding.
    const Ints subnormal = cast_bits<Ints>(cast_bits<Floats>(capped) + 0x1p14F) & 0xf;
    const Ints normal = (capped - (120 << 23) + 0x7ffff + (capped >> 20 & 1)) >> 20;
    const Ints code = (bits >> 24 & 0x80) | (capped < kLeastNormal ? subnormal : normal);
    store(codes + first,
          __builtin_convertvector(size > 0x7f800000 ? Ints{} + 0x7f : code, LaneBytes));
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
