// This says which tiles a block takes, and which outputs lie where in a tile.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/accumulators.cuh"
#include "cuda/gemm/portable/stage.cuh"
#include "cuda/gemm/tile_order.h"

namespace tokenyard::detail::cuda::portable {

/// A block's first two tiles are fixed, and it claims the rest from a counter. So tiles of unequal
/// length even out, also on a GPU that other kernels share. That changes no result.
class TileQueue {
 public:
  __device__ TileQueue(const Schedule& schedule, const TileOrder& order)
      : schedule_(schedule), order_(order), count_(order.count(schedule)) {}

  /// This says whether the block has any tile. Call it first.
  __device__ bool start() {
    if (blockIdx.x >= count_) return false;
    look_up(blockIdx.x + gridDim.x);
    return true;
  }

  [[nodiscard]] __device__ GemmTile first() const { return order_.tile(schedule_, blockIdx.x); }

  /// After the last tile, this is one without rows.
  [[nodiscard]] __device__ GemmTile next_or_empty() const {
    GemmTile tile = order_.tile(segment_, lesser(next_, count_ - 1));
    if (next_ >= count_) tile.end = tile.begin;
    return tile;
  }

  /// Call this once for each tile, before its epilogue, which hides the wait. The last claim of all
  /// wraps the counter round to 0.
  [[nodiscard]] __device__ uint32_t claim() const {
    return threadIdx.x == 0 ? atomicInc(schedule_.claimed, count_ - 1) : 0;
  }

  /// The whole block calls this to move on to the next tile. It says whether there is one.
  __device__ bool advance(uint32_t claimed, uint32_t& shared_claim) {
    if (next_ >= count_) return false;
    if (threadIdx.x == 0) shared_claim = claimed;
    __syncthreads();
    look_up(shared_claim + 2 * gridDim.x);
    return true;
  }

 private:
  __device__ void look_up(uint32_t index) {
    next_ = index;
    segment_ = order_.segment(schedule_, lesser(index, count_ - 1));
  }

  const Schedule& schedule_;
  const TileOrder& order_;
  uint32_t count_;
  uint32_t next_ = 0;
  Segment segment_ = {};
};

/// With gates, two Spans are the pre-activation behind one Span of the result. They are a lane's
/// own two in a wide warp, and else those of neighbouring lanes. This is the result's first column.
template <class C>
__device__ int32_t gated_column(const GemmTile& tile, int place) {
  constexpr int kColumns = C::Shape::kWarpColumns;
  const int within = C::Sums::kIsWide ? place % kQuadPlaces : place % kQuadPlaces / 2;
  return tile.col + place / kColumns * (kColumns / 2) + within / kSpan * kSpan;
}

/// These are the weight's outputs from a place on.
template <class C>
__device__ ColumnRun outputs_at(const GemmJob& job, const GemmTile& tile, int place) {
  if (job.accumulators_per_column() == 1) return {tile.col + place, job.width() - tile.col - place};
  const GatedTile own = job.outputs_of(gated_column<C>(tile, place), 2 * kSpan);
  const int within = place / (C::Sums::kIsWide ? kQuadPlaces : kSpan) % 2 * kSpan + place % kSpan;
  return {own.output(within), own.outputs_left(within)};
}

}  // namespace tokenyard::detail::cuda::portable
