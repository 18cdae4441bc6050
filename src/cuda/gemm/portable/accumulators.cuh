// These are a warp's accumulators. Whatever multiplies them, a lane holds what the mma instruction
// gives it: rows lane / 4 and 8 more of each subtile, and two of every eight lines of B. The
// epilogue takes them as Spans, whose columns are called places.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/shape.cuh"
#include "cuda/gemm/span.cuh"

namespace tokenyard::detail::cuda::portable {

/// A quad's Spans lie side by side, and make up so many places.
constexpr int kQuadPlaces = 4 * kSpan;

/// This says how a quad's places are dealt to four blocks of eight lines.
enum class Lines : uint8_t {
  /// Lines that can be loaded in any order go where a lane's own accumulators make up a Span.
  kShuffled,
  /// Each block has eight adjacent places, so the quad must exchange its accumulators.
  kInOrder,
  /// Line g of block j is place 4g + j, which makes up Spans too.
  kByFours,
};

template <class T, class Shape, Lines kLines>
class Accumulators {
 public:
  /// The epilogue takes two Spans at a time. They share a row in a wide warp, and else their
  /// places.
  static constexpr bool kIsWide = Shape::kWarpColumns == 2 * kQuadPlaces;
  using Couple = Span<T>[2];

  [[nodiscard]] __device__ __forceinline__ auto& of(int subtile, int block) {
    return values_[subtile * Shape::kColumnBlocks + block];
  }

  /// This is the place that a line of B's stage ends up in.
  __device__ static int place_of_line(int line) {
    if (kLines != Lines::kShuffled) return line;
    return (line & ~30) | (line >> 1 & 3) << 3 | (line >> 3 & 3) << 1;
  }

  // These say where in the tile a couple's Span lies.
  __device__ static int row(int couple, int span) {
    return opaque(Shape::row(0) + lane() / 4) +
           (kIsWide ? couple / 2 : couple) * Shape::kSubtileStride +
           8 * (kIsWide ? couple % 2 : span);
  }
  __device__ static int place(int span) {
    return opaque(Shape::column() + lane() % 4 * kSpan) + (kIsWide ? span * kQuadPlaces : 0);
  }

  /// The whole warp calls visit(couple, spans) for its couples, as far as a tile of `rows` may have
  /// them. Without kUnrolls, the accumulators move up as it goes, since registers have no run-time
  /// index.
  template <bool kUnrolls, class Visit>
  __device__ __forceinline__ void for_each_couple(int rows, Visit visit) {
    const auto visit_couple = [&](int couple, int group, int which) {
      Couple spans = {span_of(group, which, 0), span_of(group, which, 1)};
      visit(couple, spans);
    };
    const int live = (Shape::live_subtiles(rows) * Shape::kColumnBlocks + kGroup - 1) / kGroup;
    if constexpr (kUnrolls) {
#pragma unroll
      for (int couple = 0; couple < 2 * kBlocks / kGroup; ++couple) {
        if (couple / 2 < live) visit_couple(couple, couple / 2, couple % 2);
      }
    } else {
#pragma unroll 1
      for (int group = 0; group < live; ++group) {
#pragma unroll 1
        for (int which = 0; which < 2; ++which) visit_couple(2 * group + which, 0, which);
#pragma unroll
        for (int i = 4 * kGroup; i < 4 * kBlocks; ++i)
          values_[i / 4 - kGroup][i % 4] = values_[i / 4][i % 4];
      }
    }
  }

 private:
  static constexpr int kBlocks = Shape::kSubtiles * Shape::kColumnBlocks;
  static constexpr int kGroup = 8;  // So many blocks hold two couples.

  [[nodiscard]] __device__ __forceinline__ Span<T> span_of(int group, int which, int index) const {
    Span<T> span;
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const auto value = [&](int couple) {
        const int first = group * kGroup + 4 * (kIsWide ? index : couple);
        const int half = 2 * (kIsWide ? couple : index);
        return kLines == Lines::kByFours ? values_[first + i % 4][half + i / 4]
                                         : values_[first + i / 2][half + i % 2];
      };
      span.values[i] = which == 0 ? value(0) : value(1);
    }
    // Here a lane has a pair from each of four blocks. Its quad transposes them, in two rounds.
#pragma unroll
    for (int mask = 1; kLines == Lines::kInOrder && mask < 4; mask *= 2) {
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        if ((i / 2 & mask) == 0) swap_across(mask, span.values[i], span.values[i + 2 * mask]);
      }
    }
    return span;
  }

  Sum<T> values_[kBlocks][4] = {};
};

}  // namespace tokenyard::detail::cuda::portable
