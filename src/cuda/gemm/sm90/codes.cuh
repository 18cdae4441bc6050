// How packed weights become panels of B. A panel has the same bits as the unpacked weight's, and
// all that follows is as for that.
//
// The loading warps ask the copy engine for codes, several steps ahead, in a ring of their own. The
// multiplying warps decode the next step's while the tensor cores work. The loading warps cannot:
// alone on its scheduler, a warp issues only every fourth cycle.
#pragma once

#include <cstdint>

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/sm90/patch.cuh"

namespace tokenyard::detail::cuda::sm90 {

/// One panel's share of the ring, at one of its uses.
class CodeTurn {
 public:
  __device__ CodeTurn(SharedAddress base, int panel)
      : codes_(base + kPackedStages * kStageBytes + panel * kBytes),
        barriers_(base + offsetof(Shared, code_barriers) + panel * kMostCodeSlots * 16) {}

  [[nodiscard]] __device__ uint32_t parity() const { return parity_; }
  [[nodiscard]] __device__ SharedAddress codes() const { return codes_ + unit_ * kUnitBytes; }
  [[nodiscard]] __device__ Barrier full() const { return {barriers_ + unit_ * 16}; }
  [[nodiscard]] __device__ Barrier empty() const { return {barriers_ + unit_ * 16 + 8}; }

  /// A slot takes a unit for each four bits of a code.
  __device__ __forceinline__ void advance(int bits) {
    unit_ += bits / 4;
    parity_ ^= unit_ == kMostCodeSlots ? 1 : 0;
    unit_ = unit_ == kMostCodeSlots ? 0 : unit_;
  }

 private:
  static constexpr int kBytes = kStageBytes / kLoadingWarps;
  static constexpr int kUnitBytes = kPanel * kPanel / 2;
  static_assert(kBytes == kMostCodeSlots * kUnitBytes);

  SharedAddress codes_;
  SharedAddress barriers_;
  uint32_t unit_ = 0;
  uint32_t parity_ = 0;
};

/// For a loading warp, which asks for the codes of its panel.
template <bool kAcrossB>
class CodeLoader {
 public:
  __device__ CodeLoader(const Maps& maps, const GemmJob& job, SharedAddress base, int warp)
      : maps_(maps), job_(job), turn_(base, warp) {}

  /// Call it once the stage for `size_k` is empty. All steps before the last one have then
  /// mostly been decoded, so it seldom waits. `line` is the panel's first.
  __device__ __forceinline__ void load_ahead(int32_t expert, int32_t line, int32_t size_k) {
    const int bits = 8 / job_.linear.packed.codes_per_byte;
    const int32_t ahead = size_k + ((bits == 4 ? kMostCodeSlots : kMostCodeSlots / 2) - 2) * kPanel;
#pragma unroll 1
    for (int32_t at = size_k == 0 ? 0 : ahead; at <= ahead && at < job_.size_k(); at += kPanel) {
      turn_.empty().wait(turn_.parity() ^ 1);
      if (elect()) {
        const int32_t col = ((kAcrossB ? line : at) >> 3) * bits;
        turn_.full().arrive_expecting(kPanel * kPanel / 8 * bits);
        load_box(turn_.codes(), maps_.b, {col, kAcrossB ? at : line, expert}, turn_.full());
      }
      turn_.advance(bits);
    }
  }

  /// The decoding warps ask for a scale only one step before they need it.
  __device__ __forceinline__ void prefetch_scales(int32_t expert, int32_t line) const {
    const Packed& packed = job_.linear.packed;
    if constexpr (kAcrossB) {
      const auto col = static_cast<int32_t>(ExpertScales::of_col(packed, line));
      prefetch_scale_rows(packed, expert, 0, packed.rows, col, col + 1);
    } else {
      prefetch_scale_rows(packed, expert, line, kPanel);
    }
  }

 private:
  const Maps& maps_;
  const GemmJob& job_;
  CodeTurn turn_;
};

/// For a multiplying warp, which decodes half a panel of one tile: two runs for each lane. All that
/// a step needs is worked out here once, as nothing hides a warp's latency in its loop.
template <class T, class Format, bool kAcrossB>
class PanelDecoder {
 public:
  /// `warp` counts through both groups.
  __device__ __forceinline__ PanelDecoder(const GemmJob& job, const GemmTile& tile, CodeTurn& turn,
                                          int warp)
      : packed_(job.linear.packed),
        own_(packed_, tile.expert),
        turn_(turn),
        from_((warp % 2 * kRuns * kWarp + lane()) * sizeof(Codes)),
        to_(warp * kPanelBytes / 2 + swizzled(lane() / 2, lane() % 2 * 4)),
        releases_(warp % 2 == 0 && lane() == 0) {
    const int32_t line = TileOutputs(job, tile).at(warp / 2 * kPanel);
    const int32_t row = warp % 2 * kPanel / 2 + lane() / 2;
    const int32_t col = lane() % 2 * kRun;
    depth_ = kAcrossB ? row : col;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      of_line_[i] = kAcrossB ? ExpertScales::of_col(packed_, line + col)
                             : ExpertScales::of_row(packed_, line + row + 16 * i);
    }
    load_scales();
  }

  /// Fills the next step's B, together with all other multiplying warps. They have all met since
  /// any of them last used that stage.
  __device__ __forceinline__ void decode(SharedAddress b) {
    turn_.full().wait(turn_.parity());
    const SharedAddress from = turn_.codes() + from_;
    const Codes runs[] = {shared_at<Codes>(from), shared_at<Codes>(from + kWarp * sizeof(Codes))};
    // The next scales are asked for once these have been used, or using one would wait for them.
    const RunDequantizer<T, Format, kRuns> decoder(own_.dtype, scales_);
    load_scales();
    decoder.with_dequantizer([&](auto decode) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        decode(i, runs[i], [&](int v, uint4 vector) {
          shared_at<uint4>(b + (to_ ^ v << 4) + 16 * i * kRowBytes) = vector;
        });
      }
    });
    const Barrier empty = turn_.empty();
    turn_.advance(Format::kBits);
    sync_multipliers();
    if (releases_) empty.arrive();
  }

 private:
  using Codes = RunCodes<Format>;
  static constexpr int kRuns = 2;

  /// Beyond the weight, a scale that is repeated meets zeros, or makes sums that are not used.
  __device__ __forceinline__ void load_scales() {
    scales_.template load<Format>(own_, [&](int i) {
      return of_line_[i] + (kAcrossB ? ExpertScales::of_row(packed_, depth_ + 16 * i)
                                     : ExpertScales::of_col(packed_, depth_));
    });
    depth_ += kPanel;
  }

  const Packed& packed_;
  ExpertScales own_;
  CodeTurn& turn_;
  uint32_t from_;
  uint32_t to_;
  bool releases_;
  int32_t depth_;
  uint32_t of_line_[kRuns];
  PendingScales<kRuns> scales_;
};

}  // namespace tokenyard::detail::cuda::sm90
