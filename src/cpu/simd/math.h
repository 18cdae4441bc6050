// These functions on vectors of floats are good to a few units in the last place. NaN gives NaN.
#pragma once

#include "cpu/simd/vector.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

inline Ints lane_numbers() {
  Ints numbers{};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

inline Floats splat(float value) { return value - Floats{}; }

/// This is a * b + c, fused where that is one instruction. Sums of rows must not use it.
inline Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__AVX512BW__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return cast_bits<Floats>(
      vfmaq_f32(cast_bits<float32x4_t>(c), cast_bits<float32x4_t>(a), cast_bits<float32x4_t>(b)));
#else
  return a * b + c;
#endif
}

inline Floats square_root(Floats x) {
#if defined(__AVX512BW__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// These three keep a NaN in x.
inline Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }
inline Floats at_least(Floats x, float limit) { return x < limit ? splat(limit) : x; }
inline Floats magnitude(Floats x) { return cast_bits<Floats>(cast_bits<Words>(x) & 0x7fffffff); }

/// Coefficients come highest power first.
template <int kCount>
[[gnu::always_inline]] inline Floats polynomial(Floats x, const float (&coefficients)[kCount]) {
  Floats value = splat(coefficients[0]);
#pragma GCC unroll 16
  for (int i = 1; i < kCount; ++i) value = multiply_add(value, x, splat(coefficients[i]));
  return value;
}

/// This is 2^n times the Taylor series of the remainder. It underflows and overflows as expf does.
inline Floats exponential(Floats x) {
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLn2High = 0x1.62e4p-1F;  // It is short, so that its multiples are exact.
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  x = at_least(at_most(x, 89), -105);
  const Floats shifted = multiply_add(x, splat(1.44269504F), splat(kRounder));
  const Floats n = shifted - kRounder;
  const Floats rest = multiply_add(n, splat(-kLn2Low), multiply_add(n, splat(-kLn2High), x));
  const Floats series =
      polynomial(rest, {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F});
  const Words power = cast_bits<Words>(shifted) - cast_bits<uint32_t>(kRounder) + 254;
  const Words half = power >> 1;  // There are two factors, as 2^n may be no normal float.
  return series * cast_bits<Floats>(half << 23) * cast_bits<Floats>((power - half) << 23);
}

inline Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

/// This is max(x, 0) + log(1 + u) for u = exp(-|x|), where the logarithm is 2 atanh(u / (2 + u)).
inline Floats softplus(Floats x) {
  const Floats u = exponential(-magnitude(x));
  const Floats z = u / (2 + u);
  return multiply_add(
      z, polynomial(z * z, {2.F / 15, 2.F / 13, 2.F / 11, 2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3, 2.F}),
      at_least(x, 0));
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
