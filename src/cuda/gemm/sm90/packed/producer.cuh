// The producer warpgroup walks a block's tiles and fills the stages. TMA loads the codes, and all
// threads copy the tokens, which it cannot gather.
//
// Nothing here waits for a load that it has just started: a tile's tokens are looked up a tile
// ahead, and its scales are loaded a stage ahead. Every instruction here slows the consumers.
#pragma once

#include "cuda/gemm/sm90/packed/scale_loader.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

template <class C>
class Producer {
 public:
  /// Each thread arrives after its copies, and each warp after its stores and its box.
  static constexpr int kArrivals = kWarpgroupThreads + kProducerWarps;

  /// `warp` must be known to be the same in all lanes.
  __device__ Producer(const Maps& maps, const Launch& launch, int warp)
      : maps_(maps),
        order_(launch.order),
        outputs_(launch.outputs),
        job_(launch.job),
        warp_(warp & (kProducerWarps - 1)),
        scales_(launch) {}

  __device__ __forceinline__ void run() {
    load_tiles();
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

  /// An expert's rows are dealt evenly to its tiles, so that none is left with very few.
  [[nodiscard]] __device__ __forceinline__ GemmTile tile_at(uint32_t index) const {
    const Segment segment = order_.segment(job_.schedule, index);
    const GemmTile whole = order_.tile(segment, index);
    const uint32_t steps =
        static_cast<uint32_t>(segment.end - segment.begin + kTokenStep - 1) / kTokenStep;
    const uint32_t each = steps / segment.tiles();
    const uint32_t longer = steps - each * segment.tiles();
    const uint32_t own = static_cast<uint32_t>(whole.begin - segment.begin) / kTileRows;
    const auto start = [&](uint32_t tile) {
      return segment.begin +
             static_cast<int32_t>((tile * each + lesser(tile, longer)) * kTokenStep);
    };
    return {whole.expert, start(own), lesser(start(own + 1), segment.end), 0, whole.col};
  }

  /// Each lane works out one of the block's next 32 tiles, and leaves it here for the others.
  [[nodiscard]] __device__ __forceinline__ GemmTile& upcoming(int own) const {
    return shared_memory<typename C::Shared>()->upcoming[warp_][own];
  }

  /// Eight lanes gather the same rows, and each looks up one of them. A row beyond the tile repeats
  /// its last, and its results are not used.
  [[nodiscard]] __device__ __forceinline__ int32_t look_up(const GemmTile& tile) const {
    return job_.source(lesser(tile.begin + own_row() + (lane() & 7) * kTokenStep, tile.end - 1));
  }

  /// The last lane's tile is only looked ahead to, and opens the next batch.
  __device__ __forceinline__ void load_tiles() {
    int32_t next_source = 0;
    for (uint32_t batch = 0;; ++batch) {
      const uint32_t count = order_.count(job_.schedule);
      const uint32_t index = blockIdx.x + (batch * (kWarp - 1) + lane()) * gridDim.x;
      const int tiles = __popc(ballot(index < count && lane() < kWarp - 1));
      if (tiles == 0) return;
      __syncwarp();
      upcoming(lane()) = tile_at(lesser(index, count - 1));
      __syncwarp();
      if (batch == 0) {
        next_source = look_up(upcoming(0));
        scales_.begin(upcoming(0));
        scales_.load(0);
      }
      for (int own = 0; own < tiles; ++own) {
        // Padding reads token 0. Only the backward epilogue uses such a row, and it writes zeros.
        int32_t sources[kRounds];
#pragma unroll
        for (int i = 0; i < kRounds; ++i)
          sources[i] = __shfl_sync(~0U, greater(next_source, 0), i, 8);
        next_source = look_up(upcoming(own + 1));
        const GemmTile& kept = upcoming(own);
        const GemmTile tile{uniform(kept.expert), uniform(kept.begin), uniform(kept.end), 0,
                            uniform(kept.col)};
        load_codes(tile, sources, own + 1);
        load_low_rank(tile);
      }
    }
  }

  __device__ __forceinline__ void load_codes(const GemmTile& tile,
                                             const int32_t (&sources)[kRounds], int next) {
    constexpr int kPerByte = C::Format::kPerByte;
    constexpr int kBoxRows = C::kCodeBoxBytes / C::kCodeRowBytes;
    constexpr int kBoxesAlongK = kStageK / kBoxRows;
    Coordinates box = C::kIsAdjoint
                          ? Coordinates{tile.col / kPerByte + warp_ / kBoxesAlongK * kRowBytes,
                                        warp_ % kBoxesAlongK * kBoxRows, tile.expert}
                          : Coordinates{0, outputs_.at(tile, 0, warp_), tile.expert};
    const int32_t size_k = job_.size_k();
    const int32_t first_row = tile.begin + warp_ * kRowsOfTokenBox;
    const bool loads_tokens = !job_.gathers && first_row < tile.end;
    bool has_pairs = true;
#pragma unroll 1
    for (int32_t first_k = 0; first_k < size_k; first_k += kStageK) {
      state_.await_empty();
      if (elect()) {
        load_box(state_.data() + kCodesAt + warp_ * C::kCodeBoxBytes, maps_.codes, box,
                 state_.full());
#pragma unroll
        for (int half = 0; half < 2 && loads_tokens; ++half) {
          load_box(state_.data() + half * kTokenBoxBytes + warp_ * kRowsOfTokenBox * kRowBytes,
                   maps_.rows, {first_k + half * kBox, first_row, 0}, state_.full());
        }
      }
      C::kIsAdjoint ? box.row += kStageK : box.col += kStageK / kPerByte;
      if (first_k == 0) state_.describe({tile, (size_k + kStageK - 1) / kStageK});
      const auto records = scales_.convert(size_k - first_k, has_pairs);
      has_pairs = records.has_pairs;
      scales_.store(records, C::scales_of(state_));
      const bool is_last = first_k + kStageK >= size_k;
      if (is_last) scales_.begin(upcoming(next));
      scales_.load(is_last ? 0 : first_k + kStageK);
      if (job_.gathers) gather(sources, tile.end - tile.begin, first_k + thread() % 8 * 8);
      end_stage(C::kCodeBoxBytes + (loads_tokens ? 2 * kRowsOfTokenBox * kRowBytes : 0));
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
        for (int half = 0; half < 2; ++half) {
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
      const Coordinates box = C::kIsAdjoint
                                  ? Coordinates{tile.col + warp_ * kBox, first_k, tile.expert}
                                  : Coordinates{first_k, outputs_.at(tile, 0, warp_), tile.expert};
      if (elect())
        load_box(state_.data() + kCodesAt + warp_ * kLowBoxBytes, maps_.low, box, state_.full());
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
  const TileOrder& order_;
  const QuadOutputs& outputs_;
  const GemmJob& job_;
  int warp_;
  typename C::State state_;
  ScaleLoader<C> scales_;
};

}  // namespace tokenyard::detail::cuda::sm90::packed
