// These vectors are as wide as the instruction set's registers. All that differs by set is here.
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
#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Floats [[gnu::vector_size(kBytes)]] = float;
using Doubles [[gnu::vector_size(kBytes)]] = double;
using Words [[gnu::vector_size(kBytes)]] = uint32_t;
using Ints [[gnu::vector_size(kBytes)]] = int32_t;
using Bytes [[gnu::vector_size(kBytes)]] = uint8_t;
using Shorts [[gnu::vector_size(kBytes / 2)]] = uint16_t;
using FullShorts [[gnu::vector_size(kBytes)]] = uint16_t;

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

// These are for the ends of rows, which are shorter than a vector.
#if defined(__AVX512BW__)
inline Words load_some(const void* address, uint64_t bytes) {
  return cast_bits<Words>(_mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, address));
}
#else
[[gnu::noinline]] inline Words load_some(const void* address, uint64_t bytes) {
  Words words{};
  __builtin_memcpy(&words, address, bytes);
  return words;
}
#endif

[[gnu::noinline]] inline void store_some(void* address, Words words, uint64_t bytes) {
  __builtin_memcpy(address, &words, bytes);
}

// The standard library's would be shared between instruction sets.
template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}
constexpr int multiples(int count, int of) { return (count + of - 1) / of; }

/// The bytes from `address` up to the next cache line.
inline int64_t to_next_line(const void* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kCacheLine);
}

/// The offset may lie beyond the array. GCC drops calls to it that it has not inlined early, since
/// it sees no effect in them.
template <bool kIsForL1 = true>
[[gnu::always_inline]] inline void prefetch(const void* base, uint64_t offset) {
  __builtin_prefetch(cast_bits<const void*>(reinterpret_cast<uintptr_t>(base) + offset), 0,
                     kIsForL1 ? 3 : 2);
}

/// This bypasses the cache. `address` must be aligned to the vector.
inline void store_non_temporal(void* address, Words vector) {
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

inline Words shorts_as_words(Shorts values) {
#if defined(__AVX512BW__)
  return cast_bits<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, cast_bits<__m256i>(values)));
#elif defined(__AVX2__)
  return cast_bits<Words>(_mm256_cvtepu16_epi32(cast_bits<__m128i>(values)));
#else
  return __builtin_convertvector(values, Words);
#endif
}

/// This reads kLanes bytes.
inline Words bytes_as_words(const uint8_t* bytes) {
#if defined(__AVX512BW__)
  return cast_bits<Words>(_mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes)));
#elif defined(__AVX2__)
  return cast_bits<Words>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
  return (load<uint32_t>(bytes) + Words{}) >> Words{0, 8, 16, 24} & 0xff;
#endif
}

/// This reads kLanes bytes, and extends their signs.
inline Ints signed_bytes_as_ints(const uint8_t* bytes) {
#if defined(__AVX512BW__)
  return cast_bits<Ints>(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(bytes)));
#elif defined(__AVX2__)
  return cast_bits<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes))));
#else
  return cast_bits<Ints>(bytes_as_words(bytes) << 24) >> 24;
#endif
}

/// This reads 2 * kLanes bytes, and extends their signs.
inline FullShorts signed_bytes_as_shorts(const uint8_t* bytes) {
#if defined(__AVX512BW__)
  return cast_bits<FullShorts>(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
#elif defined(__AVX2__)
  return cast_bits<FullShorts>(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
  using Signed [[gnu::vector_size(2 * kLanes)]] = int8_t;
  return __builtin_convertvector(load<Signed>(bytes), FullShorts);
#endif
}

/// This takes lanes from a and b by turns. The first half of them goes to a.
[[gnu::always_inline]] inline void zip(Floats& a, Floats& b) {
#if defined(__AVX512BW__)
  const Ints order{0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
  const Floats first = _mm512_permutex2var_ps(a, cast_bits<__m512i>(order), b);
  b = _mm512_permutex2var_ps(a, cast_bits<__m512i>(order + 8), b);
#elif defined(__AVX2__)
  const Floats low = _mm256_unpacklo_ps(a, b);
  const Floats high = _mm256_unpackhi_ps(a, b);
  const Floats first = _mm256_permute2f128_ps(low, high, 0x20);
  b = _mm256_permute2f128_ps(low, high, 0x31);
#else
  const Floats first{a[0], b[0], a[1], b[1]};
  b = Floats{a[2], b[2], a[3], b[3]};
#endif
  a = first;
}

/// This zips each line of the first half with its twin in the second, and keeps the results in
/// order.
template <int kLines>
[[gnu::always_inline]] inline void zip_halves(Floats (&lines)[kLines]) {
  Floats zipped[kLines];
#pragma GCC unroll 8
  for (int i = 0; i < kLines / 2; ++i) {
    zipped[2 * i] = lines[i];
    zipped[2 * i + 1] = lines[i + kLines / 2];
    zip(zipped[2 * i], zipped[2 * i + 1]);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLines; ++i) lines[i] = zipped[i];
}

/// Each lane takes the lane of `words` that its place names.
inline Words pick(Words words, Words places) {
#if defined(__AVX512BW__)
  return cast_bits<Words>(_mm512_maskz_permutexvar_epi32(0xffff, cast_bits<__m512i>(places),
                                                         cast_bits<__m512i>(words)));
#elif defined(__AVX2__)
  return cast_bits<Words>(
      _mm256_permutevar8x32_epi32(cast_bits<__m256i>(words), cast_bits<__m256i>(places)));
#else
  return Words{words[places[0]], words[places[1]], words[places[2]], words[places[3]]};
#endif
}

/// This moves one byte of each word to its top, and clears the rest.
[[gnu::always_inline]] inline Words byte_on_top(Words words, int byte) {
  if (byte == 0) return words << 24;
  if (byte == 3) return words & 0xff000000;
#if defined(__AVX2__) && !defined(__AVX512BW__)
  const Words order = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;
  return cast_bits<Words>(
      _mm256_shuffle_epi8(cast_bits<__m256i>(words), cast_bits<__m256i>(order)));
#else
  return words >> 8 * byte << 24;
#endif
}

#if defined(__AVX512BF16__)
/// Each lane of `a` and of `b` holds two bfloat16. This adds both their products to its sum.
inline Floats multiply_add_pairs(Floats a, Floats b, Floats sums) {
  return _mm512_dpbf16_ps(sums, cast_bits<__m512bh>(a), cast_bits<__m512bh>(b));
}
#endif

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
  // The cap rounds to infinity.
  const Ints capped = rest < 143 << 23 ? rest : Ints{} + (143 << 23);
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

/// This rounds to bfloat16, to nearest even, in the upper half of each word.
inline Words round_to_bfloat16(Floats values) {
  const auto bits = cast_bits<Words>(values);
  return (bits + 0x7fff + (bits >> 16 & 1)) | cast_bits<Words>(is_nan(values));
}

/// This takes the sum of a vector's lanes, by halves.
template <class Wide, class V>
Wide total(V vector) {
  if constexpr (sizeof(V) == 2 * sizeof(Wide)) {
    return vector[0] + vector[1];
  } else {
    using Half [[gnu::vector_size(sizeof(V) / 2)]] = Wide;
    Half halves[2];
    store(halves, vector);
    return total<Wide>(halves[0] + halves[1]);
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
