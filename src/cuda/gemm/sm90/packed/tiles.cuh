// A block takes every gridDim.x-th tile. Each producer warp walks that list for itself.
#pragma once

#include "cuda/gemm/sm90/packed/layout.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

/// An expert's rows are dealt evenly to its tiles, so that none is left with very few.
__device__ __forceinline__ GemmTile tile_at(const Launch& launch, uint32_t index) {
  const Segment segment = launch.order.segment(launch.job.schedule, index);
  const GemmTile whole = launch.order.tile(segment, index);
  const uint32_t steps =
      static_cast<uint32_t>(segment.end - segment.begin + kTokenStep - 1) / kTokenStep;
  const uint32_t each = steps / segment.tiles();
  const uint32_t longer = steps - each * segment.tiles();
  const uint32_t own = static_cast<uint32_t>(whole.begin - segment.begin) / kTileRows;
  const auto start = [&](uint32_t tile) {
    return segment.begin + static_cast<int32_t>((tile * each + lesser(tile, longer)) * kTokenStep);
  };
  return {whole.expert, start(own), lesser(start(own + 1), segment.end), 0, whole.col};
}

/// This calls start(the first tile), and then visit(tile, the next one) for each tile. The last
/// tile's next is any tile. The lanes work out a batch of tiles at once, and leave them in `batch`.
template <class Start, class Visit>
__device__ __forceinline__ void for_each_tile(const Launch& launch, GemmTile (&batch)[kTileBatch],
                                              Start start, Visit visit) {
  // A batch's last tile is only looked ahead to, and opens the next batch.
  for (uint32_t first = blockIdx.x;; first += (kTileBatch - 1) * gridDim.x) {
    const uint32_t count = launch.order.count(launch.job.schedule);
    const uint32_t index = first + lane() * gridDim.x;
    const int tiles = __popc(ballot(index < count && lane() < kTileBatch - 1));
    if (tiles == 0) return;
    __syncwarp();
    if (lane() < kTileBatch) batch[lane()] = tile_at(launch, lesser(index, count - 1));
    __syncwarp();
    if (first == blockIdx.x) start(batch[0]);
    for (int own = 0; own < tiles; ++own) visit(batch[own], batch[own + 1]);
  }
}

}  // namespace tokenyard::detail::cuda::sm90::packed
