// Fragments are the 16-bit operands of mma in a warp's registers. They hold 16 of K, and run that
// far ahead of the sums, so that no product waits for shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/gemm/portable/feed.cuh"

namespace tokenyard::detail::cuda::portable {

/// Each block of eight lines of B has a pair for each eight of K.
template <class C>
struct RightFragments {
  uint32_t pairs[C::Shape::kColumnBlocks][2] = {};

  /// B's part of a stage starts at `stage`.
  __device__ __forceinline__ static RightFragments load(int stage, int first_k) {
    RightFragments out;
#pragma unroll
    for (int i = 0; i < C::Shape::kColumnBlocks / 2; ++i) {
      const uint4 words =
          C::B::template fragment<false>(stage, C::Shape::column(), 16 * i, first_k);
#pragma unroll
      for (int w = 0; w < 4; ++w) out.pairs[2 * i + w / 2][w % 2] = word_of(words, w);
    }
    return out;
  }
};

template <class C>
class Fragments {
 public:
  /// They start as zeros. Subtiles beyond `rows` may be left out.
  __device__ Fragments(typename C::Sums& sums, int rows)
      : sums_(sums), live_((rows + Shape::kSubtileStride - 1) / Shape::kSubtileStride) {}

  /// This calls visit() with a constant that covers the live subtiles, so that each few have a loop
  /// without branches. All warps of a block get the same constant, as each loop has its own
  /// barrier.
  template <int kLive = C::Shape::kSubtiles, class Visit>
  __device__ __forceinline__ void visit_live(Visit visit) const {
    constexpr int kFewer = kLive - (C::kAligned && !C::kIsNarrow ? Shape::kSubtiles / 4 : kLive);
    if constexpr (kFewer > 0) {
      if (live_ <= kFewer) return visit_live<kFewer>(visit);
    }
    visit(std::integral_constant<int, kLive>{});
  }

  /// This multiplies what it holds. It takes `next` and a block of K from the stage's A in its
  /// place, and issues that block's share of the feed's copies.
  template <int kLive>
  __device__ __forceinline__ void advance(const RightFragments<C>& next, int stage, int block,
                                          Feed<C>& feed) {
#pragma unroll
    for (int s = 0; s < kLive; ++s) {
      multiply(s);
      left_[s] = load_left(stage, s, 16 * block);
    }
    feed.copy(block, C::kTileK / 16);
    right_ = next;
  }

  /// This takes the next operands without multiplying.
  __device__ __forceinline__ void take(const RightFragments<C>& next, int stage, int first_k) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) left_[s] = load_left(stage, s, first_k);
    right_ = next;
  }

  __device__ __forceinline__ void multiply() {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (s < live_) multiply(s);
    }
  }

 private:
  using Shape = typename C::Shape;

  __device__ __forceinline__ static uint4 load_left(int stage, int subtile, int first_k) {
    return C::A::template fragment<true>(stage, Shape::row(0), subtile * Shape::kSubtileStride,
                                         first_k);
  }

  /// Odd subtiles go backwards, so that each product shares an operand with the last.
  __device__ __forceinline__ void multiply(int subtile) {
#pragma unroll
    for (int i = 0; i < Shape::kColumnBlocks; ++i) {
      const int block = subtile % 2 == 0 ? i : Shape::kColumnBlocks - 1 - i;
      mma<typename C::T>(sums_.of(subtile, block), left_[subtile], right_.pairs[block][0],
                         right_.pairs[block][1]);
    }
  }

  typename C::Sums& sums_;
  int live_;
  uint4 left_[Shape::kSubtiles] = {};
  RightFragments<C> right_;
};

}  // namespace tokenyard::detail::cuda::portable
