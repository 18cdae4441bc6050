// How a warpgroup's results leave.
//
// Storing a tile takes as long as several steps of multiplying. So its rounded sums are held in
// registers, and leave a panel at a time while the tensor cores work on the next tile.
#pragma once

#include <cstdint>

#include "cuda/gemm/sm90/patch.cuh"

namespace tokenyard::detail::cuda::sm90 {

template <class T, Epilogue kEpilogue>
class Outbox {
 public:
  __device__ Outbox(const Maps& maps, const GemmJob& job, int group, int warp)
      : maps_(maps), job_(job), group_(group), warp_(warp) {}

  [[nodiscard]] __device__ bool is_empty() const { return next_ == kPanels; }

  /// value(i) is a lane's i-th sum. `row` is the warp's first, or for a weight's gradient the
  /// warpgroup's. It must be empty. The kCount panels go to `pre` if the job has one to write, and
  /// else to `out`.
  template <int kCount = kTileSums / kPanel, class Value>
  __device__ __forceinline__ void hold(const GemmTile& tile, int32_t row, Value value) {
#pragma unroll
    for (int p = 0; p < kCount; ++p)
      held_[kPanels - kCount + p] =
          Patch::rounded<T>([&](int i) { return value(kPerPanel * p + i); });
    next_ = kPanels - kCount;
    corner_ = {tile.col - next_ * kPanel, row, tile.expert};
    end_ = tile.end;
  }

  /// Tells the compiler that an empty outbox needs no registers.
  __device__ __forceinline__ void forget() {
#pragma unroll
    for (int w = 0; w < 16 * kPanels; ++w)
      asm("" : "=r"(held_[w / 16].squares[w / 4 % 4].words[w % 4]));
  }

  __device__ __forceinline__ void send_next() {
    const int p = next_++;
    if constexpr (kEpilogue == Epilogue::kWeightGradient) {
      send_panel(corner_.col + p * kPanel, p);
    } else if (kEpilogue == Epilogue::kLinear || job_.pre.data == nullptr) {
      send(Target<T>::out(maps_, job_), {corner_.col + p * kPanel, corner_.row, 0}, end_,
           [&](SharedAddress to) { visit_held(p, [&](const Patch& patch) { patch.store(to); }); });
    } else {
      const bool has_halves = job_.activation.layout == Activation::Layout::kHalves;
      const Corner at =
          has_halves
              ? Corner{corner_.col + p % 2 * kPanel, corner_.row, p / 2}
              : Corner{corner_.col * job_.accumulators_per_column() + p * kPanel, corner_.row, 0};
      send(Target<T>::like_pre(maps_.pre, job_.pre, job_), at, end_,
           [&](SharedAddress to) { visit_held(p, [&](const Patch& patch) { patch.store(to); }); });
    }
  }

  /// Sends a warp's patch at once. store(address) puts it into shared memory.
  template <class Store>
  __device__ __forceinline__ void send(const Target<T>& target, Corner at, int32_t end,
                                       Store store) {
    if (at.col >= target.part_cols) return;
    const SharedAddress own = next_buffer() + warp_ * kPatchBytes;
    await_store_reads<1>();
    __syncwarp();
    store(own);
    fence_for_async();
    __syncwarp();
    target.send(own, at, end);
    commit_stores();
  }

 private:
  static constexpr int kPanels = kTileSums / kPanel;

  template <class Visit>
  __device__ __forceinline__ void visit_held(int p, Visit visit) const {
    visit_index<kPanels>(p, [&](auto index) { visit(held_[index]); });
  }

  /// The one that was used the time before last.
  __device__ __forceinline__ SharedAddress next_buffer() {
    return shared_address(shared().outboxes) + (2 * group_ + sent_++ % 2) * kPanelBytes;
  }

  /// No rows of a weight's gradient are ragged, so whole panels leave, either way round.
  __device__ __forceinline__ void send_panel(int32_t col, int p) {
    if (col >= job_.right.cols) return;
    const SharedAddress buffer = next_buffer();
    visit_held(p, [&](const Patch& patch) {
      job_.transposes_out ? patch.store_transposed(buffer, warp_)
                          : patch.store(buffer + warp_ * kPatchBytes);
    });
    fence_for_async();
    await_store_reads<0>();  // so that the other buffer is free too, once all have met
    sync_warpgroup(group_);
    const Corner at = job_.transposes_out ? Corner{corner_.row, col, corner_.part}
                                          : Corner{col, corner_.row, corner_.part};
    if (warp_ == 0 && elect()) store_box<true>(maps_.out, at, buffer);
    commit_stores();
  }

  const Maps& maps_;
  const GemmJob& job_;
  int group_;
  int warp_;
  uint32_t sent_ = 0;
  int next_ = kPanels;
  Corner corner_{};
  int32_t end_ = 0;
  Patch held_[kPanels];
};

}  // namespace tokenyard::detail::cuda::sm90
