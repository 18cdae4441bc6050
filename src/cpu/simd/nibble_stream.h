// This multiplies rows of 4-bit codes by a few inputs. A step loads a whole vector of codes, so
// each lane has eight adjacent ones. They share a block, so the lane's sum is scaled, and no weight
// is.
#pragma once

#include "cpu/simd/fp8.h"
#include "cpu/simd/stretch.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

constexpr int kLaneCodes = 8;

#if defined(__AVX512BF16__)
// This build takes only bfloat16 inputs. A lane holds its i-th and (i + 4)-th values as a pair, and
// one instruction multiplies both.
constexpr int kLaneProducts = kLaneCodes / 2;

inline Floats add_products(Floats a, Floats b, Floats sums) {
  return multiply_add_pairs(a, b, sums);
}
inline Floats first_products(Floats a, Floats b) { return add_products(a, b, Floats{}); }
inline Floats operand(const Floats (&lines)[kLaneCodes], int i) {
  return cast_bits<Floats>(cast_bits<Words>(lines[i]) >> 16 |
                           cast_bits<Words>(lines[i + kLaneProducts]));
}

inline Shorts upper_halves(Floats values) {
  return __builtin_convertvector(cast_bits<Words>(values) >> 16, Shorts);
}

/// The low five bits of each half of a lane choose a value, which bfloat16 must hold exactly.
inline Floats look_up(Floats low, Floats high, Words places) {
  const Words table = join(upper_halves(low), upper_halves(high));
  return cast_bits<Floats>(
      _mm512_permutexvar_epi16(cast_bits<__m512i>(places), cast_bits<__m512i>(table)));
}
#else
constexpr int kLaneProducts = kLaneCodes;

inline Floats add_products(Floats a, Floats b, Floats sums) { return multiply_add(a, b, sums); }
inline Floats first_products(Floats a, Floats b) { return a * b; }
inline Floats operand(const Floats (&lines)[kLaneCodes], int i) { return lines[i]; }
#endif

/// A LaneValues is made from a step's codes, and from its zeros in every byte of their lanes. Its
/// at(i) gives each lane's i-th value or pair before scaling, divided by kFactor.
template <class Code>
struct LaneValues {
  static constexpr float kFactor = 1;

  Words codes;

  LaneValues(Words given, Words) : codes(given) {}
  [[nodiscard]] Floats at(int i) const {
    const E2m1Values values(1, 0);
#if defined(__AVX512BF16__)
    return look_up(values.table, values.table, codes >> 4 * i);
#else
    return values.at(codes >> 4 * i);
#endif
  }
};

/// These values are signed bytes of at most 15 in size.
struct ByteValues {
  Words halves[2];

#if defined(__AVX512BW__)
  static constexpr float kFactor = 1;

  [[nodiscard]] Floats at(int i) const {
    constexpr Floats kLow{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const Words places = halves[i % 2] >> i / 2 * 8;
#if defined(__AVX512BF16__)
    return look_up(kLow, kLow - 16, places);
#else
    return _mm512_permutex2var_ps(kLow, cast_bits<__m512i>(places), kLow - 16);
#endif
  }
#else
  static constexpr float kFactor = 0x1p-24F;

  /// A byte at the top of its lane needs no extension of its sign.
  [[nodiscard]] Floats at(int i) const {
    return __builtin_convertvector(cast_bits<Ints>(byte_on_top(halves[i % 2], i / 2)), Floats);
  }
#endif
  static Bytes nibbles(Words codes, int half) { return cast_bits<Bytes>(codes >> 4 * half) & 15; }
};

template <>
struct LaneValues<UInt4> : ByteValues {
  LaneValues(Words codes, Words zeros)
      : ByteValues{{cast_bits<Words>(nibbles(codes, 0) - cast_bits<Bytes>(zeros)),
                    cast_bits<Words>(nibbles(codes, 1) - cast_bits<Bytes>(zeros))}} {}
};

#if defined(__AVX2__) && !defined(__AVX512BW__)
/// AVX2 can look up sixteen bytes, but only eight floats.
template <>
struct LaneValues<E2m1> : ByteValues {
  static constexpr float kFactor = ByteValues::kFactor / 2;

  LaneValues(Words codes, Words) : ByteValues{{doubled(codes, 0), doubled(codes, 1)}} {}

  static Words doubled(Words codes, int half) {
    const __m128i table = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    return cast_bits<Words>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table),
                                                cast_bits<__m256i>(nibbles(codes, half))));
  }
};
#endif

/// The stretch may have any length. A block must be a multiple of eight columns, or a whole row.
template <class Format>
class NibbleRows {
 public:
  static constexpr float kGain = 1;

  NibbleRows(const PackedArgs& weight, Stretch& in) : weight_(weight), in_(in) {
    for (int i = 0; i < in.count; ++i) factors_[i] = place_factor(in.values[i], in.size_k);
    for (int step = 0; step < multiples(in.size_k, kStep); ++step) {
      const auto block = [&](int lane) {
        const int col = smaller(step * kStep + lane * kLaneCodes, in.size_k - 1);
        return (in.col + col) / weight.block_cols - in.first_block;
      };
      first_blocks_[step] = block(0);
      for (int lane = 0; lane < kLanes; ++lane) places_[step][lane] = block(lane) - block(0);
      for (int i = 0; i < in.count; ++i)
        arrange(in.values[i] + step * kStep, in.size_k - step * kStep);
    }
  }

  template <int kRows, int kInputs>
  void add(int row, const RowScales (&scales)[kRows], Floats (&sums)[kRows * kInputs]) const {
    const int64_t stride = weight_.stride;
    const uint8_t* codes = weight_.codes + row * stride + in_.col / 2;
    alignas(kCacheLine) uint32_t zeros[kRows][RowScales::kMost + kLanes];
    for (int r = 0; r < kRows && kHasZeros; ++r) scales[r].spread_zeros(in_.blocks, zeros[r]);
    const auto add_step = [&](int64_t step, auto read) __attribute__((always_inline)) {
      for (int line = 0; line < kRows * kBytes; line += kCacheLine)
        prefetch(codes, kRowsAhead * stride + step * kRows * kBytes + line);
      const int64_t first = first_blocks_[step];
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        const Values values(
            read(codes + r * stride + step * kBytes),
            kHasZeros ? pick(load<Words>(zeros[r] + first), places_[step]) : Words{});
        const auto factors =
            cast_bits<Floats>(pick(load<Words>(scales[r].factors() + first), places_[step]));
        Floats own[kInputs];
#pragma GCC unroll 8
        for (int code = 0; code < kLaneProducts; ++code) {
          const Floats value = values.at(code);
#pragma GCC unroll 4
          for (int i = 0; i < kInputs; ++i) {
            const auto x = load<Floats>(in_.values[i] + step * kStep + code * kLanes);
            own[i] = code == 0 ? first_products(value, x) : add_products(value, x, own[i]);
          }
        }
#pragma GCC unroll 4
        for (int i = 0; i < kInputs; ++i)
          sums[r * kInputs + i] = multiply_add(Values::kFactor == 1 ? own[i] : own[i] * factors_[i],
                                               factors, sums[r * kInputs + i]);
      }
    };
    const int steps = in_.size_k / kStep;
    for (int step = 0; step < steps; ++step)
      add_step(step, [](const uint8_t* at) { return load<Words>(at); });
    if (const int bytes = in_.size_k % kStep / 2; bytes > 0)
      add_step(steps, [&](const uint8_t* at) { return load_some(at, bytes); });
  }

 private:
  using Values = LaneValues<typename Format::Code>;
  static constexpr bool kHasZeros = Format::kInfo.has_zeros;
  static constexpr int kStep = kLaneCodes * kLanes;  // It counts columns.

  /// This gives what an input's sums must be multiplied by. Where they could overflow, it
  /// multiplies the input instead. Doing so always would make small ones subnormal, which is slow.
  static float place_factor(float* values, int count) {
    if (Values::kFactor == 1 || cast_bits<float>(largest_magnitude(values, count)) < 0x1p90F)
      return Values::kFactor;
    for (int col = 0; col < count; ++col) values[col] *= Values::kFactor;
    return 1;
  }

  /// This puts each lane's i-th column or pair in the i-th vector, with zeros after the first
  /// `count`. Each round of zips rotates the bits of a column's place by one.
  static void arrange(float* values, int count) {
    for (int col = count; col < kStep; ++col) values[col] = 0;
    Floats lines[kLaneCodes];
    for (int i = 0; i < kLaneCodes; ++i) lines[i] = load<Floats>(values + i * kLanes);
    for (int round = 1; round < kLanes; round *= 2) zip_halves(lines);
    for (int i = 0; i < kLaneProducts; ++i) store(values + i * kLanes, operand(lines, i));
  }

  const PackedArgs& weight_;
  const Stretch& in_;
  float factors_[kRegisterInputs];
  /// Each lane's block is its step's first, plus its place.
  Words places_[PackedArgs::kMostColumns / kStep];
  int first_blocks_[PackedArgs::kMostColumns / kStep];
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
