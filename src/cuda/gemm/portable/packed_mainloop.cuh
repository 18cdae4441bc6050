// This main loop multiplies by a packed weight. It dequantises the next 16 of K while the tensor
// cores multiply the last.
#pragma once

#include "cuda/gemm/portable/packed_fragments.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
class PackedMainloop {
 public:
  __device__ PackedMainloop(const GemmJob& job, Feed<C>& feed)
      : job_(job), feed_(feed), scales_(job) {
    scales_.aim(feed_.tile());
  }

  /// This adds the products of the feed's tile, which has so many rows.
  __device__ __forceinline__ void multiply(typename C::Sums& sums, int rows) {
    const Steps<C> steps(job_, feed_.tile());
    Progress at{.fragments = {sums, rows}, .next_of_b = feed_.first_stage_of_b()};
    feed_.in_turns(steps.main, 0, [&](int count) __attribute__((always_inline)) {
      visit_format(job_.linear.packed.format, [&](auto format) __attribute__((always_inline)) {
        at.fragments.visit_live([&](auto live) __attribute__((always_inline)) {
          multiply_codes<decltype(format), live>(at, at.step + count);
        });
      });
    });
    at.fragments.multiply();
    feed_.in_turns(steps.low, steps.idle(), [&](int count) { multiply_low_rank(at, count); });
    scales_.aim(feed_.tile());
  }

 private:
  /// This is how far the products have come in a tile.
  struct Progress {
    Fragments<C> fragments;
    int next_of_b;
    int stage_of_b = 0;
    int step = 0;
    LaneScales<C> scales = {};

    __device__ __forceinline__ void take_stage_of_b() {
      stage_of_b = next_of_b + C::A::kBytes;
      next_of_b = C::Shape::stage_after(next_of_b);
    }
  };

  template <class Format, int kLive>
  __device__ __forceinline__ void multiply_codes(Progress& at, int end) {
    constexpr bool kMayHavePairs =
        DequantizerOf<C, Format>::kCanScalePairs && !kHasTwoScales<Format>;
#pragma unroll 1
    for (; at.step < end; ++at.step) {
      scales_.template update<Format>(at.scales, at.step * kRun);
      const int stage = feed_.await_stage();
      if (kMayHavePairs && at.scales.has_pairs) {
        multiply_step<CodeFragments<C, Format, kMayHavePairs>, kLive>(at, stage);
      } else {
        multiply_step<CodeFragments<C, Format, false>, kLive>(at, stage);
      }
    }
  }

  template <class Codes, int kLive>
  __device__ __forceinline__ void multiply_step(Progress& at, int stage) {
    if ((at.step & (Codes::kStepsPerStage - 1)) == 0) at.take_stage_of_b();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto next = Codes::load(at.stage_of_b, at.step, half, at.scales);
      at.fragments.template advance<kLive>(next, stage, half, feed_);
    }
  }

  __device__ __forceinline__ void multiply_low_rank(Progress& at, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int stage = feed_.await_stage();
      feed_.copy(0, 1);
      at.take_stage_of_b();
#pragma unroll 1
      for (int first_k = 0; first_k < C::kTileK; first_k += 16) {
        at.fragments.take(load_low_rank<C>(at.stage_of_b, first_k), stage, first_k);
        at.fragments.multiply();
      }
    }
  }

  const GemmJob& job_;
  Feed<C>& feed_;
  WarpScales<C> scales_;
};

}  // namespace tokenyard::detail::cuda::portable
