// This main loop multiplies by a packed weight. It dequantises the next 16 of K while the tensor
// cores multiply the last.
#pragma once

#include "cuda/gemm/portable/feed.cuh"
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
    Tile tile{
        .sums = sums, .live = Shape::live_subtiles(rows), .next_of_b = feed_.first_stage_of_b()};
    // The feed moves on between these turns, which keeps its code out of the many inner loops.
#pragma unroll 1
    while (tile.step < steps.main) {
      const int end = lesser(steps.main, tile.step + feed_.steps_left());
      visit_format(job_.linear.packed.format,
                   [&](auto format) { multiply_codes<decltype(format)>(tile, end); });
      feed_.move_on_if_done();
    }
    multiply_live(tile);
#pragma unroll 1
    for (int step = 0; step < steps.low + steps.idle(); ++step) {
      feed_.await_stage();
      feed_.copy(0, 1);
      feed_.move_on_if_done();
      if (step < steps.low) multiply_low_rank(tile);
      stage_ = Shape::stage_after(stage_);
    }
    scales_.aim(feed_.tile());
  }

 private:
  using Shape = typename C::Shape;
  /// There is a loop for every so many live subtiles.
  static constexpr int kLiveStep = C::kAligned ? 2 : Shape::kSubtiles;

  /// The fragments are always half a step ahead of the sums, and start as zeros.
  struct Tile {
    typename C::Sums& sums;
    int live;
    int next_of_b;
    int stage_of_b = 0;
    int step = 0;
    uint4 a[Shape::kSubtiles] = {};
    WeightFragments b = {};
    LaneScales<C> scales = {};

    __device__ __forceinline__ void multiply(int subtile) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        mma<typename C::T>(sums.of(subtile, j), a[subtile], b.pairs[j][0], b.pairs[j][1]);
    }

    __device__ __forceinline__ void take_stage_of_b() {
      stage_of_b = next_of_b + C::A::kBytes;
      next_of_b = Shape::stage_after(next_of_b);
    }
  };

  template <class Format, int kLive = Shape::kSubtiles>
  __device__ __forceinline__ void multiply_codes(Tile& tile, int end) {
    if constexpr (kLive > kLiveStep) {
      if (tile.live <= kLive - kLiveStep)
        return multiply_codes<Format, kLive - kLiveStep>(tile, end);
    }
    constexpr bool kMayHavePairs =
        DequantizerOf<C, Format>::kCanScalePairs && !kHasTwoScales<Format>;
#pragma unroll 1
    for (; tile.step < end; ++tile.step) {
      scales_.template update<Format>(tile.scales, tile.step * kRun);
      feed_.await_stage();
      if (kMayHavePairs && tile.scales.has_pairs) {
        multiply_step<CodeFragments<C, Format, kMayHavePairs>, kLive>(tile);
      } else {
        multiply_step<CodeFragments<C, Format, false>, kLive>(tile);
      }
      stage_ = Shape::stage_after(stage_);
    }
  }

  template <class Codes, int kLive>
  __device__ __forceinline__ void multiply_step(Tile& tile) {
    if ((tile.step & (Codes::kStepsPerStage - 1)) == 0) tile.take_stage_of_b();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const WeightFragments next = Codes::load(tile.stage_of_b, tile.step, half, tile.scales);
#pragma unroll
      for (int s = 0; s < kLive; ++s) {
        tile.multiply(s);
        tile.a[s] = load_rows(s, 16 * half);
        feed_.copy(half * kLive + s, 2 * kLive);
      }
      tile.b = next;
    }
  }

  [[nodiscard]] __device__ __forceinline__ uint4 load_rows(int subtile, int first_k) const {
    return C::A::template fragment<true>(stage_, 0, subtile * kSubtileRows, first_k);
  }

  __device__ __forceinline__ static void multiply_live(Tile& tile) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (s < tile.live) tile.multiply(s);
    }
  }

  __device__ __forceinline__ void multiply_low_rank(Tile& tile) const {
    tile.take_stage_of_b();
#pragma unroll 1
    for (int first_k = 0; first_k < C::kTileK; first_k += 16) {
      tile.b = load_low_rank<C>(tile.stage_of_b, first_k);
#pragma unroll
      for (int s = 0; s < Shape::kSubtiles; ++s) tile.a[s] = load_rows(s, first_k);
      multiply_live(tile);
    }
  }

  const GemmJob& job_;
  Feed<C>& feed_;
  WarpScales<C> scales_;
  int stage_ = 0;
};

}  // namespace tokenyard::detail::cuda::portable
