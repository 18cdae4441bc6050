// These are the scales of a warp's share of a packed weight. At any step, that share is one run
// from each of 32 of the weight's rows. Each lane loads one row's scale, before it is needed.
#pragma once

#include <cstdint>

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/portable/config.cuh"
#include "cuda/gemm/portable/tiles.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C, class Format>
using DequantizerOf = RunDequantizer<typename C::T, Format, 1,
                                     C::B::kIsKMajor ? Pairing::kNeighbours
                                                     : kQuickestPairing<typename Format::Code>>;

/// A lane multiplies every eighth of the 32 rows, so each word here serves one of four. Forward it
/// has one such set, and in the adjoint two neighbouring ones.
template <class C>
struct LaneScales {
  static constexpr int kSets = C::B::kIsKMajor ? 1 : 2;

  /// With pairs, there is one set. In the adjoint, its words then have a half for each neighbour.
  uint4 factors[kSets] = {};
  /// These are the offsets of the zeros, or forward the factors of each run's second half.
  uint4 others = {};
  bool has_pairs = false;
};

template <class C>
class WarpScales {
 public:
  __device__ explicit WarpScales(const GemmJob& job) : job_(job), packed_(job.linear.packed) {}

  /// This starts to load a tile's first scales.
  __device__ __forceinline__ void aim(const GemmTile& tile) {
    const int place = C::Shape::column() + (kIsForward ? C::Sums::place_of_line(lane()) : 0);
    const ColumnRun outputs = outputs_at<C>(job_, tile, place);
    const auto output = static_cast<int32_t>(outputs.count > 0 ? outputs.first : 0);
    first_ =
        kIsForward ? ExpertScales::of_row(packed_, output) : ExpertScales::of_col(packed_, output);
    own_ = ExpertScales(packed_, tile.expert);
    expert_ = tile.expert;
    change_at_ = 0;
    if (job_.size_k() == 0) return;
    visit_format(packed_.format, [&](auto format) {
      using Format = decltype(format);
      if (kIsForward && Format::kInfo.has_row_scales)
        pending_.set_row_scale(0, packed_.row_scale(expert_, output));
      load<Format>();
    });
  }

  /// The whole warp calls this for each step, and the block synchronises between any two calls.
  template <class Format>
  __device__ __forceinline__ void update(LaneScales<C>& scales, uint32_t first_k) {
    if (first_k < change_at_) return;
    // Beyond K, a factor of 0 keeps an overflow from meeting the tokens' zeros.
    const bool is_live = first_k + (kIsForward ? 0 : lane()) < size_k();
    share_out<Format>(scales, convert<Format>(scales.has_pairs, is_live));
    const int shift = kIsForward                ? packed_.col_shift
                      : Format::kInfo.has_zeros ? 0
                                                : packed_.row_shift;
    change_at_ = (first_k | ((1U << shift) - 1) | (kRun - 1)) + 1;
    if (change_at_ < size_k()) load<Format>();
  }

 private:
  using T = typename C::T;
  static constexpr bool kIsForward = C::B::kIsKMajor;
  /// Each step of an adjoint has scales of new rows, for which one step is too short a wait.
  static constexpr int kPrefetchedRows = 4 * kRun;

  struct Words {
    uint32_t factor = 0;
    uint32_t other = 0;
  };

  [[nodiscard]] __device__ uint32_t size_k() const { return job_.size_k(); }

  template <class Format>
  __device__ __forceinline__ void load() {
    const auto at = static_cast<int32_t>(change_at_) + (kIsForward ? 0 : lane());
    pending_.template load<Format>(own_, [&](int) {
      return first_ +
             (kIsForward ? ExpertScales::of_col(packed_, at) : ExpertScales::of_row(packed_, at));
    });
    if (kIsForward) return;
    if (Format::kInfo.has_row_scales) pending_.set_row_scale(0, packed_.row_scale(expert_, at));
    if (C::Shape::warp() == 0 && at < packed_.rows - kPrefetchedRows)
      own_.prefetch(first_ + ExpertScales::of_row(packed_, at + kPrefetchedRows));
  }

  template <class Format>
  __device__ __forceinline__ Words convert(bool& has_pairs, bool is_live) const {
    using Dequantizer = DequantizerOf<C, Format>;
    using Own = typename Dequantizer::Own;
    Words words;
    has_pairs = false;
    if constexpr (kHasTwoScales<Format>) {
      const auto factor = [&](int half) {
        const uint32_t byte = pending_.two_scales(0) >> 8 * half & 255;
        return is_live ? bits_of_float(byte_scale<Format>(byte) * pending_.row_scale(0)) : 0;
      };
      words = {factor(0), factor(1)};
    } else {
      uint32_t pair[1] = {};
      if constexpr (Dequantizer::kCanScalePairs) {
        has_pairs =
            ballot(!pending_.template as_pairs<T, Format, Own::kShift>(own_.dtype, pair)) == 0;
      }
      Scale scale[1] = {};
      if (!has_pairs) pending_.template convert<Format>(own_.dtype, scale);
      words.factor = !is_live ? 0 : has_pairs ? pair[0] : bits_of_float(scale[0].factor);
      if (Format::kInfo.has_zeros) words.other = Own::offsets(pending_.zero_pair(0));
    }
    return words;
  }

  template <class Format>
  __device__ __forceinline__ static void share_out(LaneScales<C>& scales, Words words) {
    constexpr bool kHasOthers = Format::kInfo.has_zeros || kHasTwoScales<Format>;
    auto& [factors, others] = C::shared().scales[C::Shape::warp()];
    const int own = lane() % 8 * 4 + lane() / 8;
    reinterpret_cast<uint32_t*>(factors)[own] = words.factor;
    if (kHasOthers) reinterpret_cast<uint32_t*>(others)[own] = words.other;
    __syncwarp();
    if constexpr (kIsForward) {
      scales.factors[0] = factors[lane() / 4];
      if (kHasOthers) scales.others = others[lane() / 4];
    } else {
      // The first four quads have the first half of each run.
      const uint4* sets =
          (kHasTwoScales<Format> && lane() >= 16 ? others : factors) + lane() % 4 * 2;
      scales.factors[0] = scales.has_pairs ? halves_of(sets) : sets[0];
      scales.factors[1] = sets[1];
      if (Format::kInfo.has_zeros) scales.others = halves_of(others + lane() % 4 * 2);
    }
  }

  /// This makes pairs from the low halves of two sets.
  __device__ __forceinline__ static uint4 halves_of(const uint4* sets) {
    const uint4 low = sets[0];
    const uint4 high = sets[1];
    const auto pair = [&](int i) {
      return permute_bytes(word_of(low, i), word_of(high, i), 0x5410);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  const GemmJob& job_;
  const Packed& packed_;
  ExpertScales own_;
  int32_t expert_ = 0;
  uint32_t first_ = 0;      // This is the part of a scale's index that K does not change.
  uint32_t change_at_ = 0;  // The pending scales hold from here on.
  PendingScales<1> pending_ = {};
};

}  // namespace tokenyard::detail::cuda::portable
