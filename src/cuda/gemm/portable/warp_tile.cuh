// A warp's accumulators are a few subtiles of 16 rows by 64 columns. Whatever multiplies them, a
// lane holds what the mma instruction gives it: rows lane / 4 and 8 more, and two of every eight
// columns.
#pragma once

#include <cstdint>

#include "core/gemm/schedule.h"
#include "cuda/common/words.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace tokenyard::detail::cuda::portable {

constexpr int kSubtileRows = 16;
constexpr int kWarpColumns = 64;
constexpr int kColumnBlocks = kWarpColumns / 8;

/// A Shape gives a block's warps along M and N, and its pipeline.
template <int WarpsM, int WarpsN, int TileKBytes, int Stages, int BlocksPerSm,
          bool IsNarrow = false>
struct Shape {
  static constexpr int kWarpsM = WarpsM;
  static constexpr int kWarpsN = WarpsN;
  static constexpr int kTileKBytes = TileKBytes;
  static constexpr int kStages = Stages;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  /// A narrow kernel has only the plain epilogues, and can store its result transposed.
  static constexpr bool kIsNarrow = IsNarrow;
  static constexpr int kThreads = kWarpsM * kWarpsN * kWarp;
  static constexpr int kColumns = kWarpsN * kWarpColumns;
  static constexpr int kSubtiles = kTileRows / kSubtileRows / kWarpsM;
  static constexpr int kStageBytes = (kTileRows + kColumns) * kTileKBytes;

  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarp); }
  __device__ static int column() { return warp() % kWarpsN * kWarpColumns; }
  /// Warps take subtiles in turn, so that they share the work of a tile with few rows.
  __device__ static int row(int subtile) {
    return (subtile * kWarpsM + warp() / kWarpsN) * kSubtileRows;
  }
};

/// A and B are the stages of the tile's rows and of its columns.
template <class T, class Shape, class A, class B>
class WarpTile {
 public:
  Sum<T> accumulators[Shape::kSubtiles][kColumnBlocks][4] = {};
  /// The subtiles from this one on lie beyond the tile's rows.
  int live_subtiles;

  __device__ explicit WarpTile(int rows)
      : live_subtiles(greater(rows - Shape::row(0) + Shape::kWarpsM * kSubtileRows - 1, 0) /
                      (Shape::kWarpsM * kSubtileRows)) {}

  /// These hold 16 of K, in 16-bit values.
  struct Fragments {
    uint4 a[Shape::kSubtiles];
    uint4 b[kColumnBlocks / 2];
  };

  /// Fragments are loaded and multiplied in slices, so that the two can alternate.
  static constexpr int kSlices = kColumnBlocks / 2;

  /// The early slices load the most, so that all is there when it is needed.
  __device__ __forceinline__ static void load(Fragments& to, int stage, int first_k, int slice) {
    const SharedAddress a = shared_address(shared_memory<char>()) + stage;
    const int low = lane() / 8 % 2;
    const int high = lane() / 16;
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (s / 2 == slice) to.a[s] = matrices<A>(a, Shape::row(s) + 8 * low, first_k + 8 * high);
    }
#pragma unroll
    for (int n = 0; n < kSlices; ++n) {
      if (lesser(n, 2) != slice) continue;
      to.b[n] = matrices<B>(a + A::kBytes, Shape::column() + 16 * n + 8 * high, first_k + 8 * low);
    }
  }

  template <bool kAllLive>
  __device__ __forceinline__ void multiply(const Fragments& in, int slice) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (!kAllLive && s >= live_subtiles) continue;
      mma<T>(accumulators[s][2 * slice], in.a[s], in.b[slice].x, in.b[slice].y);
      mma<T>(accumulators[s][2 * slice + 1], in.a[s], in.b[slice].z, in.b[slice].w);
    }
  }

  /// This multiplies a whole stage of float32, on the tensor cores.
  __device__ __forceinline__ void multiply_tf32(int stage) {
#pragma unroll
    for (int first = 0; first < A::kTileK; first += 8) {
      const auto word = [&]<class Of>(Of, int offset, int line, int later) {
        return to_tf32(*pointer(offset + Of::at(line + lane() / 4, first + lane() % 4 + later)));
      };
      uint32_t b[kColumnBlocks][2];
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks; ++i)
        b[i / 2][i % 2] = word(B{}, stage + A::kBytes, Shape::column() + i / 2 * 8, i % 2 * 4);
#pragma unroll
      for (int s = 0; s < Shape::kSubtiles; ++s) {
        if (s >= live_subtiles) break;
        const int row = Shape::row(s);
        const uint4 a{word(A{}, stage, row, 0), word(A{}, stage, row + 8, 0),
                      word(A{}, stage, row, 4), word(A{}, stage, row + 8, 4)};
#pragma unroll
        for (int n = 0; n < kColumnBlocks; ++n) mma_tf32(accumulators[s][n], a, b[n][0], b[n][1]);
      }
    }
  }

  /// This multiplies a whole stage in plain arithmetic, a vector of K at a time. Each count of live
  /// subtiles has its own loop, since a branch within would keep loads from running ahead.
  template <int kLive = Shape::kSubtiles>
  __device__ __forceinline__ void multiply_plainly(int stage) {
    if (live_subtiles < kLive) {
      if constexpr (kLive > 1) multiply_plainly<kLive - 1>(stage);
      return;
    }
#pragma unroll 1
    for (int first = 0; first < A::kTileK; first += kPerVector<T>) {
      Wide<T> a[2 * kLive];
#pragma unroll
      for (int i = 0; i < 2 * kLive; ++i)
        a[i] = values<A>(stage, Shape::row(i / 2) + lane() / 4 + i % 2 * 8, first);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const int line = Shape::column() + n * 8 + lane() % 4 * 2;
        const Wide<T> b[2] = {values<B>(stage + A::kBytes, line, first),
                              values<B>(stage + A::kBytes, line + 1, first)};
#pragma unroll
        for (int k = 0; k < kPerVector<T>; ++k) {
#pragma unroll
          for (int i = 0; i < 4 * kLive; ++i)
            accumulators[i / 4][n][i % 4] += a[i / 2].values[k] * b[i % 2].values[k];
        }
      }
    }
  }

 private:
  __device__ static const T* pointer(int offset) {
    return reinterpret_cast<const T*>(shared_memory<char>() + offset);
  }

  /// `line` and `first_k` are the corner of the matrix that this lane gives a row of.
  template <class Of>
  __device__ __forceinline__ static uint4 matrices(SharedAddress stage, int line, int first_k) {
    const int own = lane() % 8;
    return load_matrices<!Of::kIsKMajor>(
        stage + (Of::kIsKMajor ? Of::at(line + own, first_k) : Of::at(line, first_k + own)));
  }

  template <class Of>
  __device__ __forceinline__ static Wide<T> values(int stage, int line, int first_k) {
    if constexpr (Of::kIsKMajor)
      return Wide<T>(*reinterpret_cast<const uint4*>(pointer(stage + Of::at(line, first_k))));
    Wide<T> wide;
#pragma unroll
    for (int k = 0; k < kPerVector<T>; ++k)
      wide.values[k] = *pointer(stage + Of::at(line, first_k + k));
    return wide;
  }
};

}  // namespace tokenyard::detail::cuda::portable
