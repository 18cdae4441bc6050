#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace tokenyard::test {

/// The nearest even e4m3 code, saturating, by arithmetic that shares nothing with the library's.
inline uint32_t to_e4m3(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::min(std::abs(value), 448.F);
  const int exponent = std::max(std::ilogb(size), -6);
  const auto steps = static_cast<uint32_t>(std::nearbyint(std::ldexp(size, 3 - exponent)));
  return (exponent + 6) * 8 + steps + (std::signbit(value) ? 0x80 : 0);
}

}  // namespace tokenyard::test
