// A consumer warpgroup multiplies 64 rows of each tile. This file has its main loop.
#pragma once

#include "cuda/gemm/sm90/dense/epilogue.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

template <class T, Epilogue kEpilogue, bool kMnMajorB, bool kIsFp8>
class Consumer {
 public:
  /// `warp` counts through both warpgroups, and must be known to be the same in all lanes.
  __device__ Consumer(const Maps& maps, const Launch& launch, int warp)
      : job_(launch.job),
        warp_(warp),
        warpgroup_(warp / 4),
        epilogue_(maps, job_, warpgroup_, warp % 4) {}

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
      using Rows = typename WarpEpilogue<T, kEpilogue, kIsFp8>::Rows;
      const Rows rows = kIsGradient ? Rows{} : epilogue_.look_up_rows(tile);
      Accumulators accumulators;
      // If wgmma reads registers that were never set, ptxas may serialise all of them.
#pragma unroll
      for (float& accumulator : accumulators) accumulator = opaque(0.0F);
      if constexpr (kIsFp8) {
        multiply_fp8<kEpilogue != Epilogue::kLinear>(accumulators, state_, job_.size_k(), warp_);
        if (!has_block_scales(job_.linear.packed)) scale_outputs(accumulators, job_, tile);
        add_low_rank(accumulators);
      } else {
        multiply(accumulators, steps);
      }
      epilogue_.run(state_, accumulators, tile, rows);
    }
    while (kHolds && !epilogue_.stores.is_empty()) epilogue_.stores.send_next();
    await_stores();
  }

 private:
  static constexpr bool kIsGradient = kEpilogue == Epilogue::kWeightGradient;
  /// Such results wait in registers, and leave during the next tile's products.
  static constexpr bool kHolds = kEpilogue != Epilogue::kActivateBackward && !kIsFp8;
  static constexpr bool kMayLackK = kIsGradient || !kHolds;

  /// This starts the 16-bit products of a stage.
  __device__ __forceinline__ void start_products(Accumulators& accumulators, bool adds) const {
    constexpr int kStepOfA = (kIsGradient ? 16 * kRowBytes : 32) >> 4;
    constexpr int kStepOfB = (kMnMajorB ? 16 * kRowBytes : 32) >> 4;
    const uint64_t a = matrix_descriptor<kBoxBytes>(a_of(state_) + warpgroup_ * kBoxBytes);
    const uint64_t b = matrix_descriptor<kBoxBytes>(b_of(state_));
    state_.await_full();
    if (kEpilogue != Epilogue::kLinear) fence_async_proxy();  // Threads wrote some of it.
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      wgmma<T, kIsGradient, kMnMajorB>(accumulators, a + k * kStepOfA, b + k * kStepOfB,
                                       k > 0 || adds);
    }
    wgmma_commit();
  }

  /// A LoRA's stages follow those of an FP8 product.
  __device__ __forceinline__ void add_low_rank(Accumulators& accumulators) {
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.low_size_k(); first_k += kBox, state_.advance()) {
      wgmma_wait(accumulators);
      start_products(accumulators, true);
      wgmma_wait(accumulators);
      state_.release();
      state_.let_second_follow(warp_);
    }
  }

  /// One stage's products stay in flight while the next one's are started.
  __device__ __forceinline__ void multiply(Accumulators& accumulators, int steps) {
#pragma unroll 1
    for (int step = 0; step < greater(steps, 1); ++step, state_.advance()) {
      start_products(accumulators, step > 0);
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
  int warp_;
  int warpgroup_;
  State state_;
  WarpEpilogue<T, kEpilogue, kIsFp8> epilogue_;
};

}  // namespace tokenyard::detail::cuda::sm90::dense
