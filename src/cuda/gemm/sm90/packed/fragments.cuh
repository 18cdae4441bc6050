// A consumer warp turns a stage's codes into wgmma's left operand, in its registers.
//
// ldmatrix gives each lane one word of each of four matrices. Forward, a matrix is an output, and
// the word's pairs run along K, which is why the tokens are reordered. In the adjoint, a matrix is
// eight of K, and the word's pairs are the outputs.
#pragma once

#include "cuda/gemm/sm90/packed/layout.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

/// These are the left operands of a warpgroup's two wgmmas, for 16 of K.
struct Fragments {
  uint4 halves[2];

  /// pair(i, h) is the quad's i-th output, for the lane's two of the h-th eight of K.
  template <class Pair>
  __device__ __forceinline__ static Fragments of(Pair pair) {
    Fragments made;
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      made.halves[f] = {pair(2 * f, 0), pair(2 * f + 1, 0), pair(2 * f, 1), pair(2 * f + 1, 1)};
      pin(made.halves[f]);
    }
    return made;
  }
};

/// Forward, ldmatrix takes this address for a 16-byte vector of each output's row.
template <int kBytesOfRow>
__device__ __forceinline__ uint32_t output_rows_at(int warp, int vector) {
  const int row = lane() / 8 * kQuads + warp * 8 + lane() % 8;
  const int swizzle = lane() % 8 / (kRowBytes / kBytesOfRow);
  return (row * kBytesOfRow + (swizzle << 4)) ^ vector << 4;
}

/// This is a lane's share of a run of K, with its scales as pairs or as floats.
template <class C, bool kHasPairs>
class PackedRun {
 public:
  __device__ __forceinline__ void load(const typename C::State& state, int warp, int run) {
    const SharedAddress codes = state.data() + C::kCodesAt;
#pragma unroll
    for (int v = 0; v < C::kVectors; ++v) {
      const int across = warp * C::kVectors + v;
      words_[v] = load_matrices<C::kIsAdjoint>(
          codes + (C::kIsAdjoint ? (across / 8 * kStageK + run * kRun) * kRowBytes +
                                       swizzled(lane(), across % 8)
                                 : output_rows_at<C::kCodeRowBytes>(warp, run * C::kVectors + v)));
    }
    const ScaleTable& table = C::scales_of(state);
    kHasTwo ? load_two_scales(table, warp, run) : load_scales(table, warp, run);
  }

  [[nodiscard]] __device__ __forceinline__ Fragments dequantize(int half_of_run) const {
    return Fragments::of([&](int output, int h) {
      const int eighth = 2 * half_of_run + h;
      return C::kIsAdjoint ? pair(eighth, output) : pair(output, eighth);
    });
  }

 private:
  using Dequantizer = typename C::Dequantizer;
  using Own = typename Dequantizer::Own;
  static constexpr bool kHasZeros = C::Format::kInfo.has_zeros;
  static constexpr int kSecond = C::kIsAdjoint ? 1 : 0;

  static constexpr bool kHasTwo = kHasTwoScales<typename C::Format>;

  __device__ __forceinline__ void load_scales(const ScaleTable& table, int warp, int run) {
#pragma unroll
    for (int r = 0; r < (C::kIsAdjoint && (kHasZeros || !kHasPairs) ? 2 : 1); ++r) {
      const int at = C::kIsAdjoint ? ScaleTable::adjoint_at(run, warp, lane() % 4, r)
                                   : ScaleTable::forward_at(run, warp * 8 + lane() / 4);
      records_[r] = table.records[at];
      if (kHasZeros && !kHasPairs) zeros_[r] = table.zeros[at];
    }
  }

  /// Each lane's codes lie in one half of a run of the weight's row.
  __device__ __forceinline__ void load_two_scales(const ScaleTable& table, int warp, int run) {
    if constexpr (C::kIsAdjoint) {
      records_[0] = table.records[ScaleTable::adjoint_at(run, warp, lane() % 4, lane() / 16)];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const int at = ScaleTable::row_scale_at(run * kRun + lane() % 4 * 2 + r);
        row_scales_[r] = *reinterpret_cast<const uint4*>(table.zeros + at);
      }
    } else {
      const uint4& record = table.records[ScaleTable::forward_at(run, warp * 8 + lane() / 4)];
      const uint2 own = reinterpret_cast<const uint2*>(&record)[lane() % 4 / 2];
      records_[0] = {own.x, own.y};
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t pair(int matrix, int p) const {
    const uint32_t first = word_of(records_[0], matrix);
    const uint32_t second = word_of(records_[kSecond], matrix);
    const auto exact = [&](uint32_t offsets) {
      constexpr int kPerWord = Dequantizer::kPairsPerWord;
      return Own::at(word_of(words_[p / kPerWord], matrix), p % kPerWord, offsets);
    };
    if constexpr (!kHasPairs) {
      const uint32_t zeros = permute_bytes(zeros_[0], zeros_[kSecond], 0x8480 + matrix * 0x0101);
      return Dequantizer::in_floats(exact(Own::offsets(zeros)), float_from_bits(first),
                                    float_from_bits(second));
    } else if constexpr (!C::kIsAdjoint) {
      const auto own = [&](int word) {
        return repeat_half(word_of(records_[0], word + matrix / 2), matrix % 2);
      };
      return Dequantizer::in_pairs(exact(own(2)), own(0));
    } else if constexpr (kHasTwo) {
      using T = typename C::T;
      const uint32_t both = Dequantizer::in_pairs(exact(0), first);
      const auto whole = [&](int r) {
        return half_of<T>(both, r) * float_from_bits(word_of(row_scales_[r], matrix));
      };
      return narrow_pair<T>(whole(0), whole(1));
    } else {
      return Dequantizer::in_pairs(exact(second), first);
    }
  }

  uint4 words_[C::kVectors];
  uint4 records_[2] = {};
  uint32_t zeros_[2] = {};
  uint4 row_scales_[2];
};

/// This loads the `k`-th 16 of the rank in a stage of a LoRA.
template <class C>
__device__ __forceinline__ Fragments load_low_rank(const typename C::State& state, int warp,
                                                   int k) {
  const SharedAddress factor = state.data() + C::kCodesAt;
  if constexpr (C::kIsAdjoint) {
    return Fragments::of([&](int i, int h) {
      const int output = C::first_output(warp) + i / 2 * C::kSecondPair;
      const auto two_outputs = [&](int row) {
        return shared_at<uint32_t>(factor + output / kBox * kLowBoxBytes +
                                   swizzled(row, output % kBox / 8) + output % 8 * 2);
      };
      const int row = 16 * k + 8 * h + lane() % 4 * 2;
      return permute_bytes(two_outputs(row), two_outputs(row + 1), i % 2 == 0 ? 0x5410 : 0x7632);
    });
  } else {
    const uint4 words[] = {
        load_matrices<false>(factor + output_rows_at<2 * kLowStageK>(warp, 2 * k)),
        load_matrices<false>(factor + output_rows_at<2 * kLowStageK>(warp, 2 * k + 1))};
    return Fragments::of([&](int i, int h) { return word_of(words[h], i); });
  }
}

}  // namespace tokenyard::detail::cuda::sm90::packed
