// This main loop multiplies dense operands.
#pragma once

#include "cuda/gemm/portable/feed.cuh"
#include "cuda/gemm/portable/fragments.cuh"
#include "cuda/gemm/portable/wide_products.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
class DenseMainloop {
 public:
  __device__ DenseMainloop(const GemmJob& job, Feed<C>& feed) : job_(job), feed_(feed) {}

  /// This adds the products of the feed's tile, which has so many rows.
  __device__ __forceinline__ void multiply(typename C::Sums& sums, int rows) {
    const Steps<C> steps(job_, feed_.tile());
    if constexpr (sizeof(typename C::T) == 2) {
      Fragments<C> fragments(sums, rows);
      feed_.in_turns(steps.main + steps.low, steps.idle(), [&](int count) {
        fragments.visit_live([&](auto live) { multiply_fragments<live>(fragments, count); });
      });
      fragments.multiply();
    } else {
      WideProducts<C> products(sums, rows);
      feed_.in_turns(steps.main + steps.low, steps.idle(),
                     [&](int count) { multiply_stages(products, count); });
    }
  }

 private:
  template <int kLive>
  __device__ __forceinline__ void multiply_fragments(Fragments<C>& fragments, int steps) {
    constexpr int kBlocksOfK = C::kTileK / 16;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = feed_.await_stage();
#pragma unroll
      for (int block = 0; block < kBlocksOfK; ++block) {
        const auto next = RightFragments<C>::load(stage + C::A::kBytes, 16 * block);
        fragments.template advance<kLive>(next, stage, block, feed_);
      }
    }
  }

  __device__ __forceinline__ void multiply_stages(WideProducts<C>& products, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = feed_.await_stage();
      feed_.copy(0, 1);
      products.multiply(stage);
    }
  }

  const GemmJob& job_;
  Feed<C>& feed_;
};

}  // namespace tokenyard::detail::cuda::portable
