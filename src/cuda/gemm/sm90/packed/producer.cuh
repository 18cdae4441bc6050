// The first producer warpgroup copies each stage's codes and tokens. TMA loads the codes, and the
// tokens too unless they are gathered.
#pragma once

#include "cuda/gemm/sm90/packed/tiles.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

template <class C>
class Producer {
 public:
  /// `warp` must be known to be the same in all lanes.
  __device__ Producer(const Maps& maps, const Launch& launch, int warp)
      : maps_(maps), launch_(launch), job_(launch.job), warp_(warp & (kProducerWarps - 1)) {}

  /// A tile's tokens are looked up a tile ahead.
  __device__ __forceinline__ void run() {
    int32_t next_source = 0;
    const auto start = [&](const GemmTile& first) {
      next_source = look_up(first);
      await_inputs();
    };
    const auto visit = [&](const GemmTile& own, const GemmTile& next) {
      // Padding reads token 0. Only the backward epilogue uses such a row, and it writes zeros.
      int32_t sources[kRounds];
#pragma unroll
      for (int i = 0; i < kRounds; ++i)
        sources[i] = __shfl_sync(~0U, greater(next_source, 0), i, 8);
      next_source = look_up(next);
      const GemmTile tile{uniform(own.expert), uniform(own.begin), uniform(own.end), 0,
                          uniform(own.col)};
      load_codes(tile, sources);
      load_low_rank(tile);
    };
    for_each_tile(launch_, shared_memory<typename C::Shared>()->upcoming[warp_], start, visit);
    state_.await_empty();
    state_.describe({{-1}, 0});
    end_stage(0);
    await_copies<0>();
  }

 private:
  using T = typename C::T;
  static constexpr int kRounds = kTileRows / kTokenStep;

  __device__ static uint32_t thread() { return threadIdx.x; }
  __device__ static int own_row() { return static_cast<int>(thread() / 8); }

  /// Eight lanes gather the same rows, and each looks up one of them. A row beyond the tile repeats
  /// its last, and its results are not used.
  [[nodiscard]] __device__ __forceinline__ int32_t look_up(const GemmTile& tile) const {
    return job_.source(lesser(tile.begin + own_row() + (lane() & 7) * kTokenStep, tile.end - 1));
  }

  __device__ __forceinline__ void load_codes(const GemmTile& tile,
                                             const int32_t (&sources)[kRounds]) {
    constexpr int kPerByte = C::Format::kPerByte;
    constexpr int kBoxRows = C::kCodeBoxBytes / C::kCodeRowBytes;
    constexpr int kBoxesAlongK = kStageK / kBoxRows;
    const int32_t entry = uniform(job_.linear.entries.of(tile.expert));
    Coordinates box = C::kIsAdjoint
                          ? Coordinates{tile.col / kPerByte + warp_ / kBoxesAlongK * kRowBytes,
                                        warp_ % kBoxesAlongK * kBoxRows, entry}
                          : Coordinates{0, launch_.outputs.at(tile, 0, warp_), entry};
    const int32_t size_k = job_.size_k();
    const int32_t first_row = tile.begin + warp_ * kRowsOfTokenBox;
    const bool loads_tokens = !job_.gathers && first_row < tile.end;
#pragma unroll 1
    for (int32_t first_k = 0; first_k < size_k; first_k += C::kStageColumns) {
      state_.await_empty();
      if (elect()) {
        load_box(state_.data() + C::kCodesAt + warp_ * C::kCodeBoxBytes, maps_.codes, box,
                 state_.full());
#pragma unroll
        for (int half = 0; half < C::kTokenBoxes && loads_tokens; ++half) {
          load_box(state_.data() + half * kTokenBoxBytes + warp_ * kRowsOfTokenBox * kRowBytes,
                   maps_.rows, {first_k + half * kBox, first_row, 0}, state_.full());
        }
      }
      C::kIsAdjoint ? box.row += kStageK : box.col += kStageK / kPerByte;
      if (first_k == 0) state_.describe({tile, (size_k + C::kStageColumns - 1) / C::kStageColumns});
      if (job_.gathers) gather(sources, tile.end - tile.begin, first_k + thread() % 8 * 8);
      end_stage(C::kCodeBoxBytes +
                (loads_tokens ? C::kTokenBoxes * kRowsOfTokenBox * kRowBytes : 0));
    }
    if (C::kIsAdjoint && job_.epilogue == Epilogue::kActivateBackward) prefetch_pre(tile);
  }

  /// A thread copies the vector at `col` and the one a box further on, in each of its rows.
  __device__ __forceinline__ void gather(const int32_t (&sources)[kRounds], int tokens,
                                         int32_t col) const {
    const SharedAddress to = state_.data() + swizzled(own_row(), thread() % 8);
    const auto stride = static_cast<int32_t>(job_.rows.stride * sizeof(T));
    const T* column = row_of<T>(job_.rows, 0) + col;
    const auto copy_rounds = [&](int first, int end) {
#pragma unroll
      for (int i = first; i < end; ++i) {
        const T* from = rows_on(column, sources[i], stride);
#pragma unroll
        for (int half = 0; half < C::kTokenBoxes; ++half) {
          copy_async(to + half * kTokenBoxBytes + i * kTokenStep * kRowBytes, from + half * kBox,
                     col + half * kBox < job_.size_k());
        }
      }
    };
    // A branch costs more than a round, so rounds go in groups.
    copy_rounds(0, 1);
    if (tokens > kTokenStep) copy_rounds(1, 2);
    if (tokens > 2 * kTokenStep) copy_rounds(2, 4);
    if (tokens > 4 * kTokenStep) copy_rounds(4, 6);
    if (tokens > 6 * kTokenStep) copy_rounds(6, kRounds);
  }

  /// A LoRA's rows and its second factor follow through the same stages.
  __device__ __forceinline__ void load_low_rank(const GemmTile& tile) {
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.low_size_k(); first_k += kLowStageK) {
      state_.await_empty();
      const Coordinates box =
          C::kIsAdjoint ? Coordinates{tile.col + warp_ * kBox, first_k, tile.expert}
                        : Coordinates{first_k, launch_.outputs.at(tile, 0, warp_), tile.expert};
      if (elect())
        load_box(state_.data() + C::kCodesAt + warp_ * kLowBoxBytes, maps_.low, box, state_.full());
      const int32_t col = first_k + thread() % 4 * 8;
#pragma unroll 1
      for (int row = thread() / 4; tile.begin + row < tile.end; row += kWarpgroupThreads / 4) {
        copy_async(state_.data() + swizzled(row, thread() % 4),
                   row_of<T>(job_.low_rows, tile.begin + row) + col, col < job_.low_size_k());
      }
      end_stage(kLowBoxBytes);
    }
  }

  /// The consumers are a few stages behind, so this reaches L2 before their epilogue needs it.
  __device__ __forceinline__ void prefetch_pre(const GemmTile& tile) const {
    const int32_t row = tile.begin + static_cast<int32_t>(thread());
    if (row >= tile.end) return;
    const GatedTile pre{job_.activation.layout, job_.width(), tile.col, kTileOutputs};
#pragma unroll 1
    for (int place = 0; place < (job_.is_gated() ? 2 : 1) * kTileOutputs; place += kBox) {
      if (pre.outputs_left(place) > 0) prefetch_to_l2(row_of<T>(job_.pre, row) + pre.output(place));
    }
  }

  /// TMA's bytes may land before they are expected.
  __device__ __forceinline__ void end_stage(int bytes_of_warp) {
    state_.full().arrive_after_copies();
    __syncwarp();
    if (lane() == 0) state_.full().arrive_expecting(bytes_of_warp);
    state_.advance();
  }

  const Maps& maps_;
  const Launch& launch_;
  const GemmJob& job_;
  int warp_;
  typename C::State state_;
};

}  // namespace tokenyard::detail::cuda::sm90::packed
