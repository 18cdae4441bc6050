// A Feed copies a block's operands into its ring of stages. It runs a few steps ahead of the
// products, on into the next tile, so that no tile waits for its first loads.
//
// Packed codes are copied as if they were values. Forward, a stage of B then holds the codes of
// several steps, so B goes round the ring more slowly than A.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/config.cuh"
#include "cuda/gemm/portable/tiles.cuh"

namespace tokenyard::detail::cuda::portable {

/// These count a tile's steps of K.
template <class C>
struct Steps {
  int main;
  int low = 0;  // These are a LoRA's.

  __device__ Steps(const GemmJob& job, const GemmTile& tile)
      : main(of(C::kIsGradient ? tile.end - tile.begin : job.size_k())) {
    if (!C::kIsGradient) low = of(job.low_size_k());
    if (low > 0) main = greater(main, 1);
  }

  /// A short tile fills the ring with steps that are not multiplied. So the feed is never more than
  /// one tile ahead.
  [[nodiscard]] __device__ int idle() const { return greater(C::Shape::kStages - main - low, 0); }

 private:
  __device__ static int of(int32_t size_k) {
    return static_cast<int>((static_cast<uint32_t>(size_k) + C::kTileK - 1) / C::kTileK);
  }
};

template <class C>
class Feed {
 public:
  /// This starts to fill all stages but one.
  __device__ Feed(const GemmJob& job, const TileQueue& queue)
      : job_(job), queue_(queue), tile_(queue.first()) {
    aim();
#pragma unroll 1
    for (int step = 0; step < Shape::kStages - 1; ++step) {
      copy(0, 1);
      move_on_if_done();
    }
  }

  // When the products start on a tile, the feed is still at it.
  [[nodiscard]] __device__ const GemmTile& tile() const { return tile_; }
  [[nodiscard]] __device__ int first_stage_of_b() const { return first_of_b_; }

  /// The whole block waits for the oldest stage, and for all to be done with the one before.
  __device__ __forceinline__ int await_stage() {
    await_copies<Shape::kStages - 2>();
    __syncthreads();
    return Shape::stage_after(written_);
  }

  /// A step's copies are cut into `parts`, to mingle with the products. They go on past the end of
  /// K, where they write zeros.
  __device__ __forceinline__ void copy(int part, int parts) {
    constexpr int kOfA = RowsOfA::kCount;
    constexpr int kCopies = kOfA + C::LoadB::Own::kCount;
    const bool copies_b = !kHasSlowerB || (steps_done_ & mask_of_b_) == 0;
    if constexpr (C::kIsGradient) {
      if (part == 0) a_.begin_step(), b_.begin_step();
    }
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      if (i < kOfA) a_.copy(written_, i);
      if (i >= kOfA && copies_b) b_.copy(written_of_b() + C::A::kBytes, i - kOfA);
    }
    if (part + 1 < parts) return;
    commit_copies();
    a_.advance();
    if (copies_b) b_.advance();
    written_ = Shape::stage_after(written_);
    if (copies_b) written_of_b_ = Shape::stage_after(written_of_b_);
    --steps_left_;
    ++steps_done_;
  }

  /// This has run(count) take so many steps in all, and then skips the idle ones. The feed is aimed
  /// anew between those calls, which keeps that code out of the inner loops.
  template <class Run>
  __device__ __forceinline__ void in_turns(int steps, int idle, Run run) {
#pragma unroll 1
    while (steps + idle > 0) {
      const int count = lesser(steps, steps_left_);
      run(count);
      steps -= count;
#pragma unroll 1
      for (; idle > 0 && steps_left_ > 0; --idle) {
        await_stage();
        copy(0, 1);
      }
      move_on_if_done();
    }
  }

 private:
  using T = typename C::T;
  using Shape = typename C::Shape;
  using RowsOfA = typename C::LoadA::Own;
  static constexpr bool kHasSlowerB = C::kIsPacked && C::B::kIsKMajor;

  [[nodiscard]] __device__ int written_of_b() const {
    return kHasSlowerB ? written_of_b_ : written_;
  }

  /// After a tile's K comes its LoRA's, and then the next tile.
  __device__ __forceinline__ void move_on_if_done() {
    if (steps_left_ > 0) return;
    is_low_ = !C::kIsGradient && !is_low_ && job_.low_size_k() > 0;
    if (!is_low_) tile_ = queue_.next_or_empty();
    aim();
  }

  __device__ __forceinline__ void aim() {
    const Steps<C> steps(job_, tile_);
    steps_left_ =
        (is_low_ ? steps.low : steps.main) + (is_low_ || steps.low == 0 ? steps.idle() : 0);
    steps_done_ = 0;
    if (!is_low_) first_of_b_ = written_of_b();
    if constexpr (C::kIsGradient) {
      a_ = along_rows<typename C::LoadA>(job_.rows, tile_.row);
      b_ = along_rows<typename C::LoadB>(job_.right, tile_.col);
    } else {
      const int32_t size_k = is_low_ ? job_.low_size_k() : job_.size_k();
      a_ = {is_low_ ? job_.low_rows : job_.rows, size_k, [&](int i) {
              const int32_t row = tile_.begin + opaque(RowsOfA::row(0)) + i * RowsOfA::kRowStep;
              return row >= tile_.end ? -1 : is_low_ ? row : job_.source(row);
            }};
      aim_at_weight(size_k);
    }
  }

  template <class Loader>
  [[nodiscard]] __device__ Loader along_rows(const ConstMatrix& matrix, int64_t first) const {
    return {matrix, tile_.begin, tile_.end, job_.schedule.tokens,
            [&](int line) { return ColumnRun{first + line, matrix.cols - first - line}; }};
  }

  __device__ __forceinline__ void aim_at_weight(int32_t size_k) {
    const Packed& packed = job_.linear.packed;
    const bool has_codes = C::kIsPacked && !is_low_;
    // A value has room for two codes or for four.
    const int shift = has_codes ? packed.codes_per_byte : 0;
    const ConstMatrix weight =
        has_codes ? ConstMatrix(packed.codes_of(tile_.expert, 0), job_.dtype(), packed.rows,
                                packed.cols >> shift, packed.codes.stride / int64_t{sizeof(T)})
                  : (is_low_ ? job_.low_linear : job_.linear).of(tile_.expert);
    mask_of_b_ = (1 << shift) - 1;
    if constexpr (C::B::kIsKMajor) {
      b_ = {weight, size_k >> shift, [&](int i) {
              using Own = typename C::LoadB::Own;
              const int line = opaque(Own::row(0)) + i * Own::kRowStep;
              const ColumnRun outputs = outputs_at<C>(job_, tile_, C::Sums::place_of_line(line));
              return outputs.count > 0 ? outputs.first : -1;
            }};
    } else {
      b_ = {weight, 0, size_k, nullptr, [&](int line) {
              const ColumnRun outputs = outputs_at<C>(job_, tile_, line << shift);
              return ColumnRun{outputs.first >> shift,
                               line << shift < Shape::kColumns ? outputs.count >> shift : 0};
            }};
    }
  }

  const GemmJob& job_;
  const TileQueue& queue_;
  GemmTile tile_;
  bool is_low_ = false;
  int steps_left_ = 0;
  int written_ = 0;
  typename C::LoadA a_;
  typename C::LoadB b_;
  // Only a slower B needs these.
  int steps_done_ = 0;
  int mask_of_b_ = 0;
  int written_of_b_ = 0;
  int first_of_b_ = 0;
};

}  // namespace tokenyard::detail::cuda::portable
