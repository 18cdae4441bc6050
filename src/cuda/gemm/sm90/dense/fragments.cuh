// A subtile is a warp's 16 rows of a box. These move it between registers and memory.
#pragma once

#include "cuda/gemm/sm90/dense/layout.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

constexpr int kSubtileBytes = kSubtileRows * kRowBytes;
/// A lane has so many accumulators in each box.
constexpr int kPerBox = 32;

/// A fragment is 16 columns of a subtile, in pairs of 16-bit values. Word 2i + h has the columns 8i
/// + 2 * (lane % 4) and the next, of row lane / 4 + 8h. It is the j-th of its subtile.
struct Fragment {
  uint32_t words[4];

  __device__ __forceinline__ void load(SharedAddress subtile, int j) {
    const uint4 loaded = load_matrices<false>(subtile + swizzled(lane() % 16, 2 * j + lane() / 16));
    *this = {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }

  __device__ __forceinline__ void store(SharedAddress subtile, int j) const {
    store_matrices<false>(subtile + swizzled(lane() % 16, 2 * j + lane() / 16), vector());
  }

  /// The warp's subtile becomes 16 columns of a whole box.
  __device__ __forceinline__ void store_transposed(SharedAddress box, int warp, int j) const {
    const int row = 16 * j + lane() / 16 * 8 + lane() % 8;
    store_matrices<true>(box + swizzled(row, 2 * warp + lane() / 8 % 2), vector());
  }

 private:
  [[nodiscard]] __device__ uint4 vector() const { return {words[0], words[1], words[2], words[3]}; }
};

struct Subtile {
  Fragment fragments[4];

  /// value(i) is the lane's i-th accumulator of 32.
  template <class T, class Value>
  __device__ __forceinline__ static Subtile rounded(Value value) {
    Subtile subtile;
#pragma unroll
    for (int w = 0; w < 16; ++w)
      subtile.fragments[w / 4].words[w % 4] = narrow_pair<T>(value(2 * w), value(2 * w + 1));
    return subtile;
  }

  __device__ __forceinline__ void store(SharedAddress subtile) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) fragments[j].store(subtile, j);
  }

  __device__ __forceinline__ void store_transposed(SharedAddress box, int warp) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) fragments[j].store_transposed(box, warp, j);
  }
};

/// The gates and ups behind a subtile of the activation lie in the same rows of two adjacent boxes.
struct PreFragments {
  SharedAddress first;
  bool is_interleaved;

  __device__ __forceinline__ void load(int j, Fragment& gate, Fragment& up) const {
    if (!is_interleaved) {
      gate.load(first, j);
      return up.load(first + kBoxBytes, j);
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint2 pairs = at(j, w);
      gate.words[w] = permute_bytes(pairs.x, pairs.y, 0x5410);
      up.words[w] = permute_bytes(pairs.x, pairs.y, 0x7632);
    }
  }

  __device__ __forceinline__ void store(int j, const Fragment& gate, const Fragment& up) const {
    if (!is_interleaved) {
      gate.store(first, j);
      return up.store(first + kBoxBytes, j);
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      at(j, w) = {permute_bytes(gate.words[w], up.words[w], 0x5410),
                  permute_bytes(gate.words[w], up.words[w], 0x7632)};
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint2& at(int j, int word) const {
    const int vector = j % 2 * 4 + word / 2 * 2 + lane() % 4 / 2;
    return shared_at<uint2>(first + j / 2 * kBoxBytes + word % 2 * 8 * kRowBytes +
                            swizzled(lane() / 4, vector) + lane() % 2 * 8);
  }
};

/// Subtiles go to this matrix. In its map, each part is `part_cols` wide.
template <class T>
struct Target {
  const CUtensorMap& map;
  const Matrix& matrix;
  int32_t part_cols;

  __device__ static Target out(const Maps& maps, const GemmJob& job) {
    return {maps.out, job.out, job.width()};
  }

  __device__ static Target like_pre(const CUtensorMap& map, const Matrix& matrix,
                                    const GemmJob& job) {
    const bool has_halves = job.activation.layout == Activation::Layout::kHalves;
    return {map, matrix, static_cast<int32_t>(matrix.cols) / (has_halves ? 2 : 1)};
  }

  /// This sends a subtile from shared memory, after a fence and a __syncwarp(). TMA would not stop
  /// at the expert's `end`, so the lanes store a subtile that crosses it.
  __device__ __forceinline__ void send(SharedAddress subtile, Coordinates at, int32_t end) const {
    if (at.row + kSubtileRows <= end) {
      if (elect()) store_box(map, at, subtile);
      return;
    }
    const int32_t col = at.col + lane() % 8 * 8;
    if (col >= part_cols) return;
#pragma unroll 1
    for (int row = lane() / 8; at.row + row < end; row += 4) {
      *reinterpret_cast<uint4*>(row_of<T>(matrix, at.row + row) + at.part * part_cols + col) =
          shared_at<uint4>(subtile + swizzled(row, lane() % 8));
    }
  }
};

}  // namespace tokenyard::detail::cuda::sm90::dense
