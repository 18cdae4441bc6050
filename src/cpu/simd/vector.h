// Vectors as wide as this instruction set's registers, and what differs between the sets.
#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace tokenyard::detail::simd::TOKENYARD_ISA {

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kLanes = kBytes / 4;
constexpr int kCacheLine = 64;

using Floats [[gnu::vector_size(kBytes)]] = float;
using Doubles [[gnu::vector_size(kBytes)]] = double;
using Words [[gnu::vector_size(kBytes)]] = uint32_t;
using Ints [[gnu::vector_size(kBytes)]] = int32_t;
using Shorts [[gnu::vector_size(kBytes / 2)]] = uint16_t;

template <class To, class From>
To cast_bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <class V>
V load(const void* address) {
  V vector;
  __builtin_memcpy(&vector, address, sizeof(V));
  return vector;
}

template <class V>
void store(void* address, V vector) {
  __builtin_memcpy(address, &vector, sizeof(V));
}

// For the ends of rows.
[[gnu::noinline]] inline Words load_some(const void* address, uint64_t bytes) {
  Words words{};
  __builtin_memcpy(&words, address, bytes);
  return words;
}

[[gnu::noinline]] inline void store_some(void* address, Words words, uint64_t bytes) {
  __builtin_memcpy(address, &words, bytes);
}

/// The bytes from `address` up to the next cache line.
inline int64_t to_next_line(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kCacheLine);
}

/// The offset may lie beyond the array.
inline void prefetch(const void* base, uint64_t offset) {
  __builtin_prefetch(cast_bits<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

/// Bypasses the cache. `address` must be aligned to the vector.
inline void store_streaming(void* address, Words vector) {
#if defined(__AVX512BW__)
  _mm512_stream_si512(static_cast<__m512i*>(address), cast_bits<__m512i>(vector));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(address), cast_bits<__m256i>(vector));
#elif defined(__SSE2__)
  _mm_stream_si128(static_cast<__m128i*>(address), cast_bits<__m128i>(vector));
#else
  store(address, vector);
#endif
}

inline void fence() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// The masked AVX-512 forms below avoid a false warning from GCC 12 about the plain ones.

inline Shorts half_of(Words words, int half) {
  Shorts halves[2];
  store(halves, words);
  return halves[half];
}

inline Words join(Shorts low, Shorts high) {
#if defined(__AVX512BW__)
  const __m512i lower = _mm512_castsi256_si512(cast_bits<__m256i>(low));
  return cast_bits<Words>(_mm512_maskz_inserti64x4(0xff, lower, cast_bits<__m256i>(high), 1));
#elif defined(__AVX2__)
  return cast_bits<Words>(_mm256_set_m128i(cast_bits<__m128i>(high), cast_bits<__m128i>(low)));
#else
  using Longs [[gnu::vector_size(16)]] = uint64_t;
  return cast_bits<Words>(Longs{cast_bits<uint64_t>(low), cast_bits<uint64_t>(high)});
#endif
}

inline Floats widen_halves(Shorts halves) {
#if defined(__AVX512BW__)
  return _mm512_maskz_cvtph_ps(0xffff, cast_bits<__m256i>(halves));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(cast_bits<__m128i>(halves));
#elif defined(__aarch64__)
  return cast_bits<Floats>(vcvt_f32_f16(cast_bits<float16x4_t>(halves)));
#else
  const Ints bits = __builtin_convertvector(halves, Ints);
  const Ints rest = bits & 0x7fff;
  const auto subnormal = cast_bits<Ints>(__builtin_convertvector(rest, Floats) * 0x1p-24F);
  const Ints normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
  return cast_bits<Floats>(cast_bits<Words>(bits & 0x8000) << 16 |
                           cast_bits<Words>(rest < 0x400 ? subnormal : normal));
#endif
}

inline Shorts narrow_to_halves(Floats values) {
#if defined(__AVX512BW__)
  return cast_bits<Shorts>(_mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return cast_bits<Shorts>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return cast_bits<Shorts>(vcvt_f16_f32(cast_bits<float32x4_t>(values)));
#else
  const auto bits = cast_bits<Ints>(values);
  const Ints rest = bits & 0x7fffffff;
  const Ints capped = rest < 143 << 23 ? rest : Ints{} + (143 << 23);  // which rounds to infinity
  // Near 0.5, floats are 2^-24 apart like subnormal halves, so this addition does the rounding.
  const Ints subnormal = cast_bits<Ints>(cast_bits<Floats>(rest) + 0.5F) & 0x7ff;
  const Ints normal = (capped - (112 << 23) + 0xfff + (capped >> 13 & 1)) >> 13;
  const Ints size = (rest < 113 << 23 ? subnormal : normal) | ((rest > 0x7f800000) & 0x3ff);
  return __builtin_convertvector((bits >> 16 & 0x8000) | size, Shorts);
#endif
}

inline Ints is_nan(Floats values) {
  return values != values;  // NOLINT(misc-redundant-expression)
}

/// Rounds to bfloat16, to nearest even, in the upper half of each word.
inline Words round_to_bfloat16(Floats values) {
  const auto bits = cast_bits<Words>(values);
  return (bits + 0x7fff + (bits >> 16 & 1)) | cast_bits<Words>(is_nan(values));
}

/// The sum of a vector's lanes, by halves.
template <class Wide, class V>
Wide total(V vector) {
  constexpr int kCount = kBytes / sizeof(Wide);
  Wide lanes[kCount];
  store(lanes, vector);
  for (int half = kCount / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
  }
  return lanes[0];
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
