// A consumer warpgroup multiplies 128 outputs of each tile. This file has its main loop, which
// dequantises the next 16 of K while the tensor cores multiply the last.
#pragma once

#include "cuda/gemm/sm90/packed/epilogue.cuh"
#include "cuda/gemm/sm90/packed/fp8.cuh"
#include "cuda/gemm/sm90/packed/fragments.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

template <class C>
class Consumer {
 public:
  /// `warp` counts through both warpgroups, and must be known to be the same in all lanes.
  __device__ Consumer(const Launch& launch, int warp)
      : launch_(launch), job_(launch.job), warp_(warp) {}

  __device__ __forceinline__ void run() {
    const int first_col = warp_ / 4 * kQuads / 2 * (job_.epilogue == Epilogue::kActivate ? 2 : 4);
    for (uint32_t steps_stored = 0;;) {
      state_.await_full();
      auto [tile, steps] = state_.descriptor();
      if (tile.expert < 0) break;
      if (tile.col + first_col >= job_.width()) {
        state_.skip(steps + (job_.low_size_k() + kLowStageK - 1) / kLowStageK);
        continue;
      }
      const WarpEpilogue<C> epilogue(launch_, tile, warp_);
      Accumulators accumulators = {};
      wgmma_wait(accumulators);
      const int tokens = tile.end - tile.begin;
      // The second warpgroup stays a stage behind, so one multiplies during the other's epilogue.
      // With few tokens, the wait for memory matters more.
      if (warp_ >= 4 && tokens > kTileRows / 2) state_.first_is_done().wait(state_.parity());
      if constexpr (kHasTwo) {
        multiply_narrowest<true, kTokenStep>(accumulators, tokens, steps);
        epilogue.apply_row_scales(accumulators);
      } else if constexpr (C::kHasPairs) {
        if (has_pairs(state_)) multiply_narrowest<true, kTokenStep>(accumulators, tokens, steps);
        // Floats are then the rare case. Two widths are enough, as dequantising is their limit.
        if (steps > 0) multiply_narrowest<false, kTileRows / 2>(accumulators, tokens, steps);
      } else {
        multiply_narrowest<false, (C::kIsFp8 ? 2 : 1) * kTokenStep>(accumulators, tokens, steps);
      }
      multiply_low_rank(accumulators);
      epilogue.run(accumulators, steps_stored);
      // After the epilogue's branches, ptxas no longer knows that the lanes agree on the stage.
      state_.count = uniform(state_.count);
    }
  }

 private:
  using T = typename C::T;
  using State = typename C::State;
  static constexpr bool kHasTwo = kHasTwoScales<typename C::Format>;

  __device__ static bool has_pairs(const State& state) {
    return ballot(C::scales_of(state).has_pairs != 0) != 0;
  }

  __device__ __forceinline__ void release() const {
    state_.template release<true>();
    state_.let_second_follow(warp_);
  }

  template <int kWidth>
  __device__ __forceinline__ static void start_products(Accumulators& accumulators,
                                                        const Fragments& a, const State& state,
                                                        int k) {
    const uint64_t b = matrix_descriptor<0>(state.data(), k / 4 * kTokenBoxBytes + k % 4 * 32);
    wgmma_fence();
#pragma unroll
    for (int f = 0; f < 2; ++f) wgmma<T, kWidth>(accumulators[f], a.halves[f], b);
    wgmma_commit();
  }

  /// A token's result does not depend on the width.
  template <bool kHasPairs, int kWidthStep, int kWidth = kTileRows>
  __device__ __forceinline__ void multiply_narrowest(Accumulators& accumulators, int tokens,
                                                     int& steps) {
    if constexpr (kWidth > kWidthStep) {
      if (tokens <= kWidth - kWidthStep)
        return multiply_narrowest<kHasPairs, kWidthStep, kWidth - kWidthStep>(accumulators, tokens,
                                                                              steps);
    }
    if constexpr (C::kIsFp8) {
      multiply_fp8<C, kWidth>(accumulators, state_, steps, warp_);
    } else {
      multiply<kHasPairs, kWidth>(accumulators, steps);
    }
  }

  /// The current stage must be full. With pairs, this stops early at a stage that has floats.
  template <bool kHasPairs, int kWidth>
  __device__ __forceinline__ void multiply(Accumulators& accumulators, int& steps) {
    // ptxas moves a load's first use up to it, and the warp then waits. It cannot do so across the
    // loop's end, so as many runs are loaded there as registers allow.
    constexpr int kEarly = kHasPairs && !C::kIsAdjoint && C::kVectors == 1 ? 3 : 1;
    constexpr bool kMayStop = kHasPairs && !kHasTwo;
    PackedRun<C, kHasPairs> runs[kStageRuns];
    const auto load = [&](const State& state, int first, int last) {
#pragma unroll
      for (int run = first; run <= last; ++run) runs[run].load(state, warp_, run);
    };
    fence_async_proxy();
    load(state_, 0, kEarly);
    Fragments a = runs[0].dequantize(0);
    uint32_t next_has_pairs = 1;
#pragma unroll 1
    do {
      const State next = state_.next_if(--steps > 0);
#pragma unroll
      for (int k = 0; k < 2 * kStageRuns; ++k) {
        start_products<kWidth>(accumulators, a, state_, k);
        if (k == 2 * kStageRuns - 2) {
          next.await_full();
          fence_async_proxy();
          if (kMayStop) next_has_pairs = C::scales_of(next).has_pairs;
          load(next, 0, 0);
        } else if (k % 2 == 0 && k / 2 >= kEarly) {
          load(state_, k / 2 + 1, k / 2 + 1);
        }
        wgmma_wait_for_previous();
        a = runs[(k + 1) / 2 % kStageRuns].dequantize((k + 1) % 2);
      }
      load(next, 1, kEarly);
      // Without this wait, ptxas serialises every wgmma in a kernel that has four widths or more.
      // The other warpgroup fills the gap.
      wgmma_wait(accumulators);
      release();
      state_.advance();
    } while (kMayStop ? ballot(next_has_pairs != 0 && steps > 0) != 0 : steps > 0);
  }

  __device__ __forceinline__ void multiply_low_rank(Accumulators& accumulators) {
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.low_size_k();
         first_k += kLowStageK, state_.advance()) {
      state_.await_full();
      fence_async_proxy();
#pragma unroll 1
      for (int k = 0; k < kLowStageK / 16 && first_k + 16 * k < job_.low_size_k(); ++k) {
        start_products<kTileRows>(accumulators, load_low_rank<C>(state_, warp_, k), state_, k);
        wgmma_wait(accumulators);
      }
      release();
    }
  }

  const Launch& launch_;
  const GemmJob& job_;
  int warp_;
  State state_;
};

}  // namespace tokenyard::detail::cuda::sm90::packed
