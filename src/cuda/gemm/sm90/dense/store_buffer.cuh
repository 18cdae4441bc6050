// A consumer warpgroup's results leave through this buffer.
//
// Storing a tile takes as long as several steps of multiplying. So its rounded values are held in
// registers, and leave a box at a time while the tensor cores work on the next tile.
#pragma once

#include "cuda/gemm/sm90/dense/fragments.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

template <class T, Epilogue kEpilogue, bool kIsFp8>
class StoreBuffer {
 public:
  __device__ StoreBuffer(const Maps& maps, const GemmJob& job, int warpgroup, int warp)
      : maps_(maps), job_(job), warpgroup_(warpgroup), warp_(warp) {}

  [[nodiscard]] __device__ bool is_empty() const { return next_ == kBoxes; }

  /// value(i) is a lane's i-th accumulator. `row` is the warp's first, or for a weight's gradient
  /// the warpgroup's. The buffer must be empty. The kCount boxes go to `pre` if the job has one to
  /// write, and else to `out`.
  template <int kCount = kTileN / kBox, class Value>
  __device__ __forceinline__ void hold(const GemmTile& tile, int32_t row, Value value) {
#pragma unroll
    for (int p = 0; p < kCount; ++p)
      held_[kBoxes - kCount + p] =
          Subtile::rounded<T>([&](int i) { return value(kPerBox * p + i); });
    next_ = kBoxes - kCount;
    origin_ = {tile.col - next_ * kBox, row, tile.expert};
    end_ = tile.end;
    // An FP8 product needs those registers for its partial sums.
#pragma unroll
    for (int p = 0; kIsFp8 && p < kCount; ++p) send_next();
  }

  /// This tells the compiler that an empty buffer needs no registers.
  __device__ __forceinline__ void forget() {
#pragma unroll
    for (int w = 0; w < 16 * kBoxes; ++w)
      asm("" : "=r"(held_[w / 16].fragments[w / 4 % 4].words[w % 4]));
  }

  __device__ __forceinline__ void send_next() {
    const int p = next_++;
    if constexpr (kEpilogue == Epilogue::kWeightGradient) {
      send_box(origin_.col + p * kBox, p);
    } else if (kEpilogue == Epilogue::kLinear || job_.pre.data == nullptr) {
      send(Target<T>::out(maps_, job_), {origin_.col + p * kBox, origin_.row, 0}, end_,
           [&](SharedAddress to) {
             visit_held(p, [&](const Subtile& subtile) { subtile.store(to); });
           });
    } else {
      const bool has_halves = job_.activation.layout == Activation::Layout::kHalves;
      const Coordinates at =
          has_halves ? Coordinates{origin_.col + p % 2 * kBox, origin_.row, p / 2}
                     : Coordinates{origin_.col * job_.accumulators_per_column() + p * kBox,
                                   origin_.row, 0};
      send(Target<T>::like_pre(maps_.pre, job_.pre, job_), at, end_, [&](SharedAddress to) {
        visit_held(p, [&](const Subtile& subtile) { subtile.store(to); });
      });
    }
  }

  /// This sends a warp's subtile at once. store(address) puts it into shared memory.
  template <class Store>
  __device__ __forceinline__ void send(const Target<T>& target, Coordinates at, int32_t end,
                                       Store store) {
    if (at.col >= target.part_cols) return;
    const SharedAddress own = next_buffer() + warp_ * kSubtileBytes;
    await_store_reads<1>();
    __syncwarp();
    store(own);
    fence_async_proxy();
    __syncwarp();
    target.send(own, at, end);
    commit_stores();
  }

 private:
  static constexpr int kBoxes = kTileN / kBox;

  template <class Visit>
  __device__ __forceinline__ void visit_held(int p, Visit visit) const {
    visit_index<kBoxes>(p, [&](auto index) { visit(held_[index]); });
  }

  /// This is the one that was used the time before last.
  __device__ __forceinline__ SharedAddress next_buffer() {
    return shared_address(shared().store_buffers) + (2 * warpgroup_ + sent_++ % 2) * kBoxBytes;
  }

  /// No rows of a weight's gradient are ragged, so whole boxes leave, either way round.
  __device__ __forceinline__ void send_box(int32_t col, int p) {
    if (col >= job_.right.cols) return;
    const SharedAddress buffer = next_buffer();
    visit_held(p, [&](const Subtile& subtile) {
      job_.transposes_out ? subtile.store_transposed(buffer, warp_)
                          : subtile.store(buffer + warp_ * kSubtileBytes);
    });
    fence_async_proxy();
    await_store_reads<0>();  // After the barrier, the other buffer is free too.
    sync_threads(1 + warpgroup_, kWarpgroupThreads);
    const Coordinates at = job_.transposes_out ? Coordinates{origin_.row, col, origin_.part}
                                               : Coordinates{col, origin_.row, origin_.part};
    if (warp_ == 0 && elect()) store_box<true>(maps_.out, at, buffer);
    commit_stores();
  }

  const Maps& maps_;
  const GemmJob& job_;
  int warpgroup_;
  int warp_;
  uint32_t sent_ = 0;
  int next_ = kBoxes;
  Coordinates origin_{};
  int32_t end_ = 0;
  Subtile held_[kBoxes];
};

}  // namespace tokenyard::detail::cuda::sm90::dense
