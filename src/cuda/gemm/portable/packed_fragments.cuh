// A warp turns a stage's codes into mma's right operands, in its registers. K keeps its order, so
// the sums are those of the dense kernel on the dequantised weight.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/fragments.cuh"
#include "cuda/gemm/portable/warp_scales.cuh"

namespace tokenyard::detail::cuda::portable {

template <class Word>
__device__ __forceinline__ Word shared_word(int offset) {
  return *reinterpret_cast<const Word*>(shared_memory<char>() + offset);
}

/// This gives a lane's two neighbouring rows of an adjoint's stage, from a byte of the row on.
template <class C, class Word>
__device__ __forceinline__ void load_neighbours(Word (&words)[2], int stage, int first_k,
                                                int byte) {
#pragma unroll
  for (int b = 0; b < 2; ++b) {
    const int own = C::B::vector_at(lane() % 4 * 2 + b, byte / kVectorBytes) + byte % kVectorBytes;
    words[b] = shared_word<Word>(stage + own + first_k * C::B::kVectors * kVectorBytes);
  }
}

template <class C, class Format, bool kHasPairs>
class CodeFragments {
 public:
  /// Forward, a stage of B holds the codes of so many steps.
  static constexpr int kStepsPerStage =
      C::B::kIsKMajor ? C::Shape::kTileKBytes / Format::kRunBytes : 1;

  /// This dequantises one half of a step. B's part of a stage starts at `stage`.
  __device__ __forceinline__ static RightFragments<C> load(int stage, int step, int half,
                                                           const LaneScales<C>& scales) {
    RightFragments<C> out;
    if constexpr (C::B::kIsKMajor) {
      const int first =
          (step & (kStepsPerStage - 1)) * Format::kRunBytes + half * Format::kRunBytes / 2;
      const int own = stage + (C::B::vector_at(C::Shape::column() + lane() / 4, 0) ^ first);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t factor =
            word_of(kHasTwoScales<Format> && half == 1 ? scales.others : scales.factors[0], j);
        const int row = own + 8 * j * C::Shape::kTileKBytes;
#pragma unroll
        for (int h = 0; h < 2; ++h)
          out.pairs[j][h] = scaled(forward_pair(row, h, word_of(scales.others, j)), factor, factor);
      }
    } else {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int eighth = 2 * half + h;
        uint32_t words[2];
        load_adjoint_words(words, stage, 8 * eighth);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const uint32_t pair =
              Own::at(words[j / kPairsPerWord], j % kPairsPerWord, word_of(scales.others, eighth));
          out.pairs[j][h] =
              scaled(pair, word_of(scales.factors[0], eighth), word_of(scales.factors[1], eighth));
        }
      }
    }
    return out;
  }

 private:
  using Dequantizer = DequantizerOf<C, Format>;
  using Own = typename Dequantizer::Own;
  static constexpr int kPairsPerWord = Dequantizer::kPairsPerWord;

  __device__ __forceinline__ static uint32_t scaled(uint32_t pair, uint32_t low, uint32_t high) {
    if constexpr (kHasPairs) {
      return Dequantizer::in_pairs(pair, low);
    } else {
      return Dequantizer::in_floats(pair, float_from_bits(low), float_from_bits(high));
    }
  }

  /// Of each eight codes from `row` on, a lane has the two at its place in the quad.
  __device__ __forceinline__ static uint32_t forward_pair(int row, int h, uint32_t offsets) {
    if constexpr (Format::kPerByte == 1) {
      return Own::at(shared_word<uint16_t>(row + 8 * h + lane() % 4 * 2), 0, offsets);
    } else {
      const auto both = shared_word<uint64_t>(row);
      const uint32_t own = permute_bytes(both, both >> 32, 0x40 + lane() % 4 * 0x11);
      return Own::at(own, h, offsets);
    }
  }

  /// A quad has four adjacent outputs. This pairs their codes in each lane's two rows.
  __device__ __forceinline__ static void load_adjoint_words(uint32_t (&words)[2], int stage,
                                                            int first_k) {
    std::conditional_t<Format::kPerByte == 1, uint32_t, uint16_t> rows[2];
    load_neighbours<C>(rows, stage, first_k,
                       (C::Shape::column() + lane() / 4 * 4) / Format::kPerByte);
    words[0] = permute_bytes(rows[0], rows[1], Format::kPerByte == 1 ? 0x5140 : 0x5410);
    if (Format::kPerByte == 1) words[1] = permute_bytes(rows[0], rows[1], 0x7362);
  }
};

/// This loads a LoRA's dense factor, with its outputs in the same lines as the codes'.
template <class C>
__device__ __forceinline__ RightFragments<C> load_low_rank(int stage, int first_k) {
  if constexpr (C::B::kIsKMajor) return RightFragments<C>::load(stage, first_k);
  RightFragments<C> out;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    uint64_t rows[2];
    load_neighbours<C>(rows, stage, first_k + 8 * i, 2 * (C::Shape::column() + lane() / 4 * 4));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      out.pairs[j][i] =
          permute_bytes(rows[0] >> j / 2 * 32, rows[1] >> j / 2 * 32, j % 2 == 0 ? 0x5410 : 0x7632);
    }
  }
  return out;
}

}  // namespace tokenyard::detail::cuda::portable
