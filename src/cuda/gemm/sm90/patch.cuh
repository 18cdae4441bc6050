// A warp's 16 rows of a panel, in registers and on their way to and from memory.
#pragma once

#include <cstdint>

#include "cuda/gemm/sm90/pipeline.cuh"

namespace tokenyard::detail::cuda::sm90 {

constexpr int kPatchRows = 16;
constexpr int kPatchBytes = kPatchRows * kRowBytes;
/// A lane's sums in each panel.
constexpr int kPerPanel = 32;

/// Calls visit(index) with an index below kEnd as a constant, since registers have no other kind.
template <int kEnd, int kFirst = 0, class Visit>
__device__ __forceinline__ void visit_index(int index, Visit visit) {
  if constexpr (kEnd - kFirst > 1) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    index < kMiddle ? visit_index<kMiddle, kFirst>(index, visit)
                    : visit_index<kEnd, kMiddle>(index, visit);
  } else {
    visit(std::integral_constant<int, kFirst>{});
  }
}

template <class T>
__device__ __forceinline__ float half_of(uint32_t word, int half) {
  return widen(T{static_cast<uint16_t>(word >> half * 16)});
}

template <class Value>
__device__ __forceinline__ Value& shared_at(SharedAddress address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

/// Sixteen columns of a patch, as pairs of 16-bit values in the order of the sums: word 2i + h has
/// columns 8i + 2 * (lane % 4) and the next, of row lane / 4 + 8h. It is the j-th of its patch.
struct Square {
  uint32_t words[4];

  __device__ __forceinline__ void load(SharedAddress patch, int j) {
    const uint4 loaded = load_matrices<false>(patch + swizzled(lane() % 16, 2 * j + lane() / 16));
    *this = {{loaded.x, loaded.y, loaded.z, loaded.w}};
  }

  __device__ __forceinline__ void store(SharedAddress patch, int j) const {
    store_matrices<false>(patch + swizzled(lane() % 16, 2 * j + lane() / 16), vector());
  }

  /// The warp's patch becomes 16 columns of a whole panel.
  __device__ __forceinline__ void store_transposed(SharedAddress panel, int warp, int j) const {
    const int row = 16 * j + lane() / 16 * 8 + lane() % 8;
    store_matrices<true>(panel + swizzled(row, 2 * warp + lane() / 8 % 2), vector());
  }

 private:
  [[nodiscard]] __device__ uint4 vector() const { return {words[0], words[1], words[2], words[3]}; }
};

struct Patch {
  Square squares[4];

  /// value(i) is the lane's i-th sum of 32.
  template <class T, class Value>
  __device__ __forceinline__ static Patch rounded(Value value) {
    Patch patch;
#pragma unroll
    for (int w = 0; w < 16; ++w)
      patch.squares[w / 4].words[w % 4] = narrow_pair<T>(value(2 * w), value(2 * w + 1));
    return patch;
  }

  __device__ __forceinline__ void store(SharedAddress patch) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) squares[j].store(patch, j);
  }

  __device__ __forceinline__ void store_transposed(SharedAddress panel, int warp) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) squares[j].store_transposed(panel, warp, j);
  }
};

/// The gates and ups behind a patch of the activation, in the same rows of two adjacent panels.
struct PreSquares {
  SharedAddress first;
  bool is_interleaved;

  __device__ __forceinline__ void load(int j, Square& gate, Square& up) const {
    if (!is_interleaved) {
      gate.load(first, j);
      return up.load(first + kPanelBytes, j);
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      const uint2 pairs = at(j, w);
      gate.words[w] = __byte_perm(pairs.x, pairs.y, 0x5410);
      up.words[w] = __byte_perm(pairs.x, pairs.y, 0x7632);
    }
  }

  __device__ __forceinline__ void store(int j, const Square& gate, const Square& up) const {
    if (!is_interleaved) {
      gate.store(first, j);
      return up.store(first + kPanelBytes, j);
    }
#pragma unroll
    for (int w = 0; w < 4; ++w) {
      at(j, w) = {__byte_perm(gate.words[w], up.words[w], 0x5410),
                  __byte_perm(gate.words[w], up.words[w], 0x7632)};
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ uint2& at(int j, int word) const {
    const int vector = j % 2 * 4 + word / 2 * 2 + lane() % 4 / 2;
    return shared_at<uint2>(first + j / 2 * kPanelBytes + word % 2 * 8 * kRowBytes +
                            swizzled(lane() / 4, vector) + lane() % 2 * 8);
  }
};

/// A matrix that patches go to. In its map, each part is `part_cols` wide.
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

  /// Sends a patch from shared memory, after a fence and a __syncwarp(). The copy engine would not
  /// stop at the expert's `end`, so the lanes store a patch that crosses it.
  __device__ __forceinline__ void send(SharedAddress patch, Corner at, int32_t end) const {
    if (at.row + kPatchRows <= end) {
      if (elect()) store_box(map, at, patch);
      return;
    }
    const int32_t col = at.col + lane() % 8 * 8;
    if (col >= part_cols) return;
#pragma unroll 1
    for (int row = lane() / 8; at.row + row < end; row += 4) {
      *reinterpret_cast<uint4*>(row_of<T>(matrix, at.row + row) + at.part * part_cols + col) =
          shared_at<uint4>(patch + swizzled(row, lane() % 8));
    }
  }
};

}  // namespace tokenyard::detail::cuda::sm90
