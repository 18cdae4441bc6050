// These are the parts of the packed kernel that only the adjoint of an FP8 product has.
//
// A stage is one block of K. Its products start from zero, and are scaled and added in float32.
// The registers hold such partial sums for half of a warpgroup's outputs and tokens at a time.
#pragma once

#include "cuda/gemm/sm90/packed/layout.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

/// Each thread of the scale producer has one token. Scales for a weight's rows are already in it.
class Fp8Scales {
 public:
  __device__ explicit Fp8Scales(const Launch& launch)
      : job_(launch.job), packed_(job_.linear.packed) {}

  __device__ __forceinline__ void begin(const GemmTile& tile) {
    source_ = greater(job_.source(lesser(tile.begin + token(), tile.end - 1)), 0);
    expert_ = uniform(tile.expert), col_ = uniform(tile.col);
  }

  __device__ __forceinline__ void load(int32_t first_k) {
    pending_.load<Fp8>(ExpertScales(packed_, expert_), [&](int i) {
      return ExpertScales::of_row(packed_, first_k) +
             ExpertScales::of_col(packed_, col_ + i * kRoundedBlock);
    });
    of_token_ =
        load_global(row_of<uint32_t>(job_.rounded_rows.scales, source_) + first_k / kRoundedBlock);
  }

  __device__ __forceinline__ void store(FactorTable& table, int32_t) const {
    Scale scales[2];
    pending_.convert<Fp8>(packed_.scales.dtype, scales);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      table.set(i, token(),
                float_from_bits(of_token_) * (has_block_scales(packed_) ? scales[i].factor : 1));
  }

 private:
  __device__ static int token() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }

  const GemmJob& job_;
  const Packed& packed_;
  int32_t source_ = 0;
  int32_t expert_ = 0;
  int32_t col_ = 0;
  uint32_t of_token_ = 0;
  PendingScales<2> pending_;
};

/// This is a lane's share of a stage's codes, for 16 outputs.
///
/// ldmatrix transposes pairs of bytes, so it gives a lane two of K for two outputs. Each two of its
/// matrices make up four adjacent places of K. Half of the lanes take them in the other order,
/// which puts the rows of a matrix in different banks.
struct TransposedCodes {
  uint4 runs[kStageRuns];

  __device__ __forceinline__ void load(SharedAddress codes, int vector) {
    const int pair = (lane() / 8 ^ lane() / 4) % 2;
    const int k = lane() / 16 * 16 + lane() % 8 / 2 * 4 + pair * 2 + lane() % 2;
    const SharedAddress own = codes + vector / 8 * kStageK * kRowBytes + swizzled(k, vector % 8);
#pragma unroll
    for (int run = 0; run < kStageRuns; ++run)
      runs[run] = load_matrices<true>(own + run * kRun * kRowBytes);
  }

  /// This is wgmma's left operand for a run of K.
  [[nodiscard]] __device__ __forceinline__ uint4 operand(int run) const {
    const uint32_t first = lane() % 4 < 2 ? 0x6420 : 0x2064;
    const uint32_t second = first + 0x1111;
    const auto [x, y, z, w] = runs[run];
    uint4 words{permute_bytes(x, y, first), permute_bytes(x, y, second), permute_bytes(z, w, first),
                permute_bytes(z, w, second)};
    pin(words);
    return words;
  }
};

/// This multiplies `steps` stages, of which the first must be full, for up to kWidth tokens.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_fp8(Accumulators& accumulators, typename C::State& state,
                                             int steps, int warp) {
  constexpr int kPart = kTileRows / 2;
  TransposedCodes codes;
  fence_async_proxy();
  codes.load(state.data() + C::kCodesAt, 2 * warp);
#pragma unroll 1
  for (; steps > 0; --steps, state.advance()) {
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      uint4 a[kStageRuns];
#pragma unroll
      for (int run = 0; run < kStageRuns; ++run) a[run] = codes.operand(run);
      const auto multiply_part = [&]<int kFirst, int kCount>() {
        constexpr bool kIsLast = kFirst + kCount == kWidth;
        const uint64_t b = matrix_descriptor<0>(state.data(), kFirst * kRowBytes);
        float partial[kTileRows / 2];  // The first wgmma does not read these.
        wgmma_fence();
        wgmma_e4m3<false, kCount>(partial, a[0], b);
#pragma unroll
        for (int run = 1; run < kStageRuns; ++run)
          wgmma_e4m3<true, kCount>(partial, a[run], b + 2 * run);
        wgmma_commit();
        if (kIsLast) {
          const auto next = f == 0 ? state : state.next_if(steps > 1);
          if (f == 1) next.await_full(), fence_async_proxy();
          codes.load(next.data() + C::kCodesAt, 2 * warp + 1 - f);
        }
        uint4 factors[kCount / kTokenStep];
#pragma unroll
        for (int i = 0; i < kCount / kTokenStep; ++i)
          factors[i] = C::scales_of(state).factors[warp / 4][kFirst / kTokenStep + i][lane() % 4];
        wgmma_wait(partial);
        if (kIsLast && f == 1) state.template release<true>(), state.let_second_follow(warp);
        promote<kCount / 2>(accumulators[f] + kFirst / 2, partial, [&](int i) {
          return float_from_bits(word_of(factors[i / 8], i / 4 % 2 * 2 + i % 2));
        });
      };
      multiply_part.template operator()<0, lesser(kWidth, kPart)>();
      if constexpr (kWidth > kPart) multiply_part.template operator()<kPart, kWidth - kPart>();
    }
  }
}

}  // namespace tokenyard::detail::cuda::sm90::packed
