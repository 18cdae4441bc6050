// These are the parts of the packed kernel that only the adjoint of an FP8 product has.
//
// A stage is one block of K. Its products start from zero, and are scaled and added in float32.
// The registers hold such partial sums for one of a warpgroup's two wgmmas at a time.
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

/// This loads 32 of K for 16 of the stage's outputs, as wgmma's left operand.
///
/// ldmatrix transposes pairs of bytes, so it gives a lane two of K for two outputs. Each two of its
/// matrices make up four adjacent places of K. Half of the lanes take them in the other order,
/// which puts the rows of a matrix in different banks.
__device__ __forceinline__ uint4 load_transposed(SharedAddress codes, int vector, int run) {
  const int k =
      lane() / 16 * 16 + lane() % 8 / 2 * 4 + (lane() / 8 ^ lane() / 4) % 2 * 2 + lane() % 2;
  const uint4 words = load_matrices<true>(codes + (vector / 8 * kStageK + run * kRun) * kRowBytes +
                                          swizzled(k, vector % 8));
  const uint32_t first = lane() % 4 < 2 ? 0x6420 : 0x2064;
  const uint32_t second = first + 0x1111;
  uint4 operand{permute_bytes(words.x, words.y, first), permute_bytes(words.x, words.y, second),
                permute_bytes(words.z, words.w, first), permute_bytes(words.z, words.w, second)};
  pin(operand);
  return operand;
}

/// This multiplies `steps` stages, for up to kWidth tokens.
template <class C, int kWidth>
__device__ __forceinline__ void multiply_fp8(Accumulators& accumulators, typename C::State& state,
                                             int steps, int warp) {
  // The registers do not hold partial sums for the widest tile.
  constexpr int kPart = kWidth == kTileRows ? kWidth / 2 : kWidth;
  float partial[kTileRows / 2] = {};
  wgmma_wait(partial);
#pragma unroll 1
  for (; steps > 0; --steps, state.advance()) {
    state.await_full();
    fence_async_proxy();
#pragma unroll
    for (int f = 0; f < 2; ++f) {
      uint4 a[kStageRuns];
#pragma unroll
      for (int run = 0; run < kStageRuns; ++run)
        a[run] = load_transposed(state.data() + C::kCodesAt, 2 * warp + f, run);
#pragma unroll
      for (int first = 0; first < kWidth; first += kPart) {
        const uint64_t b = matrix_descriptor<0>(state.data(), first * kRowBytes);
        wgmma_fence();
        wgmma_e4m3<false, kPart>(partial, a[0], b);
#pragma unroll
        for (int run = 1; run < kStageRuns; ++run)
          wgmma_e4m3<true, kPart>(partial, a[run], b + 2 * run);
        wgmma_commit();
        uint4 factors[kPart / kTokenStep];
#pragma unroll
        for (int i = 0; i < kPart / kTokenStep; ++i)
          factors[i] = C::scales_of(state).factors[warp / 4][first / kTokenStep + i][lane() % 4];
        wgmma_wait(partial);
        promote<kPart / 2>(accumulators[f] + first / 2, partial, [&](int i) {
          return float_from_bits(word_of(factors[i / 8], i / 4 % 2 * 2 + i % 2));
        });
      }
    }
    state.template release<true>();
    state.let_second_follow(warp);
  }
}

}  // namespace tokenyard::detail::cuda::sm90::packed
