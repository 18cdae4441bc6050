// A Shape says how a block's warps share its tile, and how deep its ring of stages is.
#pragma once

#include "core/gemm/schedule.h"
#include "cuda/common/words.cuh"

namespace tokenyard::detail::cuda::portable {

/// A warp's share is a few subtiles of so many rows.
constexpr int kSubtileRows = 16;

template <int WarpsM, int WarpsN, int WarpColumns, int TileKBytes, int Stages, int BlocksPerSm>
struct Shape {
  static constexpr int kWarpsM = WarpsM;
  static constexpr int kWarpsN = WarpsN;
  static constexpr int kWarpColumns = WarpColumns;
  static constexpr int kTileKBytes = TileKBytes;
  static constexpr int kStages = Stages;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr int kWarps = kWarpsM * kWarpsN;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kColumns = kWarpsN * kWarpColumns;
  static constexpr int kColumnBlocks = kWarpColumns / 8;
  /// Warps take subtiles in turn, so that they share the work of a tile with few rows.
  static constexpr int kSubtileStride = kWarpsM * kSubtileRows;
  static constexpr int kSubtiles = kTileRows / kSubtileStride;
  static constexpr int kStageBytes = (kTileRows + kColumns) * kTileKBytes;

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  __device__ static int column() { return warp() % kWarpsN * kWarpColumns; }
  __device__ static int row(int subtile) {
    return subtile * kSubtileStride + (kWarpsM > 1 ? warp() / kWarpsN * kSubtileRows : 0);
  }

  /// This counts the warp's subtiles that have any of a tile's rows.
  __device__ static int live_subtiles(int rows) {
    return greater(rows - row(0) + kSubtileStride - 1, 0) / kSubtileStride;
  }

  /// Stages are named by their offsets in shared memory.
  __device__ static int stage_after(int stage) {
    return stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
};

}  // namespace tokenyard::detail::cuda::portable
