// This main loop multiplies dense operands.
#pragma once

#include "cuda/gemm/portable/feed.cuh"
#include "cuda/gemm/portable/warp_tile.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
class DenseMainloop {
 public:
  __device__ DenseMainloop(const GemmJob& job, Feed<C>& feed) : job_(job), feed_(feed) {
    if constexpr (kHasFragments) {
      feed_.await_stage();
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) feed_.copy(slice, kKBlocks * kSlices);
    }
  }

  /// This adds the products of the feed's tile, which has so many rows.
  __device__ __forceinline__ void multiply(typename C::Sums& sums, int rows) {
    const Steps<C> steps(job_, feed_.tile());
    // The idle steps take a second turn, without rows. One call keeps the code small.
#pragma unroll 1
    for (int turn = 0; turn < (steps.idle() > 0 ? 2 : 1); ++turn, rows = 0) {
      const int count = turn == 0 ? steps.main + steps.low : steps.idle();
      if constexpr (!kHasFragments) {
        multiply_stages({sums, rows}, count);
      } else if (C::kAligned && !C::kIsNarrow && rows > kTileRows - kSubtileRows) {
        multiply_fragments<true>({sums, rows}, count);
      } else {
        multiply_fragments<false>({sums, rows}, count);
      }
    }
  }

 private:
  static constexpr bool kHasFragments = sizeof(typename C::T) == 2;
  static constexpr int kKBlocks = C::kTileK / 16;
  static constexpr int kSlices = WarpTile<C>::kSlices;

  /// Each k_block multiplies 16 of K, and loads the next one's fragments. So the barrier comes
  /// before a stage's last k_block, which begins to refill that stage.
  template <bool kAllLive>
  __device__ __forceinline__ void multiply_fragments(WarpTile<C> warp_tile, int steps) {
    typename WarpTile<C>::Fragments fragments[2];
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) warp_tile.load(fragments[0], stage_, 0, slice);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int k_block = 0; k_block < kKBlocks; ++k_block) {
        const int later = (k_block + 1) % kKBlocks;
        if (later == 0) {
          feed_.move_on_if_done();
          feed_.await_stage();
          stage_ = C::Shape::stage_after(stage_);
        }
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          warp_tile.load(fragments[later % 2], stage_, later * 16, slice);
          warp_tile.template multiply<kAllLive>(fragments[k_block % 2], slice);
          feed_.copy(later * kSlices + slice, kKBlocks * kSlices);
        }
      }
    }
  }

  __device__ __forceinline__ void multiply_stages(WarpTile<C> warp_tile, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      feed_.await_stage();
      feed_.copy(0, 1);
      feed_.move_on_if_done();
      if constexpr (C::kTf32) {
        warp_tile.multiply_tf32(stage_);
      } else {
        warp_tile.multiply_plainly(stage_);
      }
      stage_ = C::Shape::stage_after(stage_);
    }
  }

  const GemmJob& job_;
  Feed<C>& feed_;
  int stage_ = 0;
};

}  // namespace tokenyard::detail::cuda::portable
