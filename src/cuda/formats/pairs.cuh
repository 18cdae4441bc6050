// These turn a word of codes into pairs of 16-bit values, exactly and before any scale.
//
// Pairs<Code, T, kPairing>::at(word, p, offsets) is the word's p-th pair, as two values of the type
// Exact that are each 2^kShift times too small. offsets(zeros) prepares the zeros of the two
// halves.
#pragma once

#include <type_traits>

#include "core/formats/codes.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// A pair is two neighbouring codes, or the codes at one place in both halves of a word.
enum class Pairing : uint8_t { kNeighbours, kHalfWordApart };

/// This is the pairing that takes the fewest instructions. KOrder matches inputs to it.
template <class Code>
constexpr Pairing kQuickestPairing =
    Code::kBits == 4 ? Pairing::kHalfWordApart : Pairing::kNeighbours;

/// This is a pair of T with 2^exponent in both halves.
template <class T>
constexpr uint32_t power_of_two_pair(int exponent) {
  return (std::is_same_v<T, Half> ? (15U + exponent) << 10 : (127U + exponent) << 7) * 0x00010001;
}

constexpr uint32_t kSignBits = 0x80008000;

template <class Code, class T, Pairing kPairing>
struct Pairs;

template <class T, Pairing kPairing>
struct Pairs<E4m3, T, kPairing> {
  using Exact = Half;
  static constexpr int kShift = kConvertsE4m3 ? 0 : 8;

  __device__ static uint32_t offsets(uint32_t) { return 0; }

  __device__ __forceinline__ static uint32_t at(uint32_t word, int p, uint32_t) {
    if (kPairing == Pairing::kHalfWordApart) word = permute_bytes(word, 0, 0x3120);
    if constexpr (kConvertsE4m3) return halves_of_e4m3(word, p);
    const uint32_t high = permute_bytes(word, 0, p == 0 ? 0x1404 : 0x3424);
    const uint32_t size = high >> 1 & 0x3f803f80;
    return (high & kSignBits) | size | ((size + 0x00800080) & 0x40004000);  // Only NaN carries.
  }
};

/// A code's magnitude goes to the bottom of the exponent, and its sign to the top.
template <class T, Pairing kPairing>
struct Pairs<E2m1, T, kPairing> {
  using Exact = T;
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  static constexpr int kShift = kIsHalf ? 14 : 126;

  __device__ static uint32_t offsets(uint32_t) { return 0; }

  __device__ __forceinline__ static uint32_t at(uint32_t word, int p, uint32_t) {
    constexpr int kMagnitudeAt = kIsHalf ? 9 : 6;
    constexpr uint32_t kMagnitudes = 0x00070007 << kMagnitudeAt;
    if constexpr (kPairing == Pairing::kNeighbours) {
      const uint32_t both =
          permute_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f, 0x8480 + p * 0x0101);
      if (kIsHalf) return (both << 12 & kSignBits) | (both << kMagnitudeAt & kMagnitudes);
      return both * ((1 << 12) + (1 << kMagnitudeAt)) & (kSignBits | kMagnitudes);
    } else {
      // Both codes of a byte move together, so two pairs share these three instructions.
      const uint32_t magnitudes = p < 2 ? word << (kMagnitudeAt - 4) : word >> (12 - kMagnitudeAt);
      const uint32_t signs = p < 2 ? word << 8 : word;
      // In float16, the first code's sign would meet the second one's magnitude.
      if (kIsHalf)
        return (signs << (p % 2 == 0 ? 4 : 0) & kSignBits) |
               (magnitudes << (p % 2 == 0 ? 4 : 0) & kMagnitudes);
      const uint32_t both = select_bits(kMagnitudes | kMagnitudes >> 4, magnitudes, signs);
      return both << (p % 2 == 0 ? 4 : 0) & (kSignBits | kMagnitudes);
    }
  }
};

/// A code in the mantissa of a base adds itself to that base.
template <class T>
struct Pairs<UInt4, T, Pairing::kNeighbours> {
  using Exact = T;
  static constexpr int kShift = 0;
  static constexpr uint32_t kBases = power_of_two_pair<T>(std::is_same_v<T, Half> ? 10 : 7);

  __device__ static uint32_t offsets(uint32_t zeros) { return zeros + (kBases | kSignBits); }

  __device__ __forceinline__ static uint32_t at(uint32_t word, int p, uint32_t offsets) {
    const uint32_t both = permute_bytes(word, word >> 4, 0x0400 + p * 0x0101);
    return multiply_add_pairs<T>(masked_or(both, 0x000f000f, kBases), power_of_two_pair<T>(0),
                                 offsets);
  }
};

/// A value whose bits are below 256 is those bits times the least subnormal. So both codes of a
/// byte can stay where they are, and the largest power of two scales them up.
template <class T>
struct Pairs<UInt4, T, Pairing::kHalfWordApart> {
  using Exact = T;
  static constexpr int kShift = std::is_same_v<T, Half> ? 9 : 6;
  static constexpr int kLargest = std::is_same_v<T, Half> ? 15 : 127;

  __device__ static uint32_t offsets(uint32_t zeros) {
    return multiply_add_pairs<T>(zeros, power_of_two_pair<T>(kLargest) | kSignBits, kSignBits);
  }

  __device__ __forceinline__ static uint32_t at(uint32_t word, int p, uint32_t offsets) {
    return multiply_add_pairs<T>(word >> p / 2 * 8 & 0x000f000f << p % 2 * 4,
                                 power_of_two_pair<T>(kLargest - p % 2 * 4), offsets);
  }
};

/// A byte is its low seven bits less its top one, and each part adds itself to a base.
template <class T, Pairing kPairing>
struct Pairs<SInt8, T, kPairing> {
  using Exact = T;
  static constexpr int kShift = 0;

  __device__ static uint32_t offsets(uint32_t) { return 0; }

  __device__ __forceinline__ static uint32_t at(uint32_t word, int p, uint32_t) {
    constexpr uint32_t kBases = power_of_two_pair<T>(std::is_same_v<T, Half> ? 10 : 7);
    const uint32_t both = kPairing == Pairing::kNeighbours
                              ? permute_bytes(word, 0, 0x4140 + p * 0x0202)
                              : word >> 8 * p;
    return multiply_add_pairs<T>(masked_or(both, 0x007f007f, kBases), power_of_two_pair<T>(0),
                                 masked_or(both, 0x00800080, kBases | kSignBits));
  }
};

}  // namespace tokenyard::detail::cuda
