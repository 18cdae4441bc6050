// A consumer warpgroup multiplies 64 rows of each tile. This file has its main loop.
#pragma once

#include "cuda/gemm/sm90/dense/epilogue.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

template <class T, Epilogue kEpilogue, bool kMnMajorB>
class Consumer {
 public:
  /// `warp` counts through both warpgroups, and must be known to be the same in all lanes.
  __device__ Consumer(const Maps& maps, const Launch& launch, int warp)
      : job_(launch.job), warpgroup_(warp / 4), epilogue_(maps, job_, warpgroup_, warp % 4) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      state_.await_full();
      const auto [tile, steps] = state_.descriptor();
      if (tile.expert < 0) break;
      const bool has_rows = kIsGradient ? tile.row + warpgroup_ * kBox < job_.rows.cols
                                        : tile.begin + warpgroup_ * kBox < tile.end;
      if (!has_rows) {
        state_.skip(greater(steps, 1) + (kEpilogue == Epilogue::kActivateBackward ? 4 : 0));
        continue;
      }
      using Rows = typename WarpEpilogue<T, kEpilogue>::Rows;
      const Rows rows = kIsGradient ? Rows{} : epilogue_.look_up_rows(tile);
      Accumulators accumulators;
      // If wgmma reads registers that were never set, ptxas may serialise all of them.
#pragma unroll
      for (float& accumulator : accumulators) accumulator = opaque(0.0F);
      multiply(accumulators, steps);
      epilogue_.run(state_, accumulators, tile, rows);
    }
    while (kHolds && !epilogue_.stores.is_empty()) epilogue_.stores.send_next();
    await_stores();
  }

 private:
  static constexpr bool kIsGradient = kEpilogue == Epilogue::kWeightGradient;
  /// Such results wait in registers, and leave during the next tile's products.
  static constexpr bool kHolds = kEpilogue != Epilogue::kActivateBackward;
  static constexpr bool kMayLackK = kIsGradient || !kHolds;

  /// One stage's products stay in flight while the next one's are started.
  __device__ __forceinline__ void multiply(Accumulators& accumulators, int steps) {
    constexpr int kStepOfA = (kIsGradient ? 16 * kRowBytes : 32) >> 4;
    constexpr int kStepOfB = (kMnMajorB ? 16 * kRowBytes : 32) >> 4;
#pragma unroll 1
    for (int step = 0; step < greater(steps, 1); ++step, state_.advance()) {
      const uint64_t a = matrix_descriptor<kBoxBytes>(a_of(state_) + warpgroup_ * kBoxBytes);
      const uint64_t b = matrix_descriptor<kBoxBytes>(b_of(state_));
      state_.await_full();
      if (kEpilogue != Epilogue::kLinear) fence_async_proxy();  // Threads wrote some of it.
      wgmma_fence();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<T, kIsGradient, kMnMajorB>(accumulators, a + k * kStepOfA, b + k * kStepOfB,
                                         k > 0 || step > 0);
      }
      wgmma_commit();
      wgmma_wait_for_previous();
      if (step > 0) state_.previous().release();
      while (kHolds && !epilogue_.stores.is_empty()) {
        epilogue_.stores.send_next();
        if (step + 1 < steps) break;
      }
    }
    wgmma_wait(accumulators);
    state_.previous().release();
    if constexpr (kHolds) epilogue_.stores.forget();
    // Such a stage held only a descriptor. Skipping its products would cost the loop its overlap.
    if (kMayLackK && steps == 0) {
#pragma unroll
      for (float& accumulator : accumulators) accumulator = opaque(0.0F);
    }
  }

  const GemmJob& job_;
  int warpgroup_;
  State state_;
  WarpEpilogue<T, kEpilogue> epilogue_;
};

}  // namespace tokenyard::detail::cuda::sm90::dense
