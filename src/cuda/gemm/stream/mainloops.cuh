// In each of these main loops, a warp multiplies a tile of one expert's weight by a group's inputs,
// over its own part of K. Weights go straight from memory to registers, and each is read once. They
// call await_rows() before they read an input, but may read weights earlier.
//
// As in the mma instruction, lane / 4 is a lane's "row" and lane % 4 its "quarter" of each step.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/words.cuh"
#include "cuda/formats/dequantize.cuh"

namespace tokenyard::detail::cuda {

constexpr int kStreamThreads = 128;
constexpr int kStreamBlocksPerSm = 4;
/// A lane has so many loads in flight from each row. Longer runs beat more resident warps.
constexpr int kStreamVectors = 4;
constexpr int kStreamWarps = kStreamThreads / kWarp;

template <class T>
struct Operands {
  const StreamJob& job;
  const GatedTile& tile;
  int32_t expert;
  const T* weight;
  const int32_t* slots;  // These are the group's, and then -1.
  int row = static_cast<int>(threadIdx.x % kWarp / 4);
  int quarter = static_cast<int>(threadIdx.x % 4);
  int warp = static_cast<int>(threadIdx.x / kWarp);

  [[nodiscard]] __device__ int size_k() const { return static_cast<int>(job.in.cols); }

  /// A LoRA's kernel has already waited for the inputs, and its own result is needed only at the
  /// end.
  __device__ void await_rows() const {
    if (!job.has_lora()) await_inputs();
  }

  /// This is null if the group has no such member.
  [[nodiscard]] __device__ const T* input(int member) const {
    return slots[member] < 0 ? nullptr : row_of<T>(job.in, slots[member] / job.slots_per_row);
  }

  /// This is where an output's weights start, or null beyond the tile's end.
  [[nodiscard]] __device__ const T* weights(int place) const {
    const int64_t output = tile.output_or(place, -1);
    return output < 0 ? nullptr
                      : weight + output * (job.linear.transposed ? 1 : job.linear.weight.stride);
  }
};

template <class Vector, class T>
__device__ __forceinline__ Vector load_if(bool wanted, const T* base, int64_t offset) {
  return wanted && base != nullptr ? *reinterpret_cast<const Vector*>(base + offset) : Vector{};
}

template <class T>
__device__ __forceinline__ uint4 load_once_if(bool wanted, const T* base, int64_t offset) {
  return wanted && base != nullptr
             ? load_non_temporal(reinterpret_cast<const uint4*>(base + offset))
             : uint4{};
}

/// This uses tensor cores on aligned 16-bit [out, in] weights. A lane's vector holds another part
/// of K than mma expects, but its input's holds the same part, so the sum is the same.
template <class T>
struct KMajorMainloop {
  static constexpr int kSplitK = kStreamWarps;
  static constexpr int kBlocksPerSm = kStreamBlocksPerSm;
  static constexpr int kOutputs = 32;

  __device__ static void run(const Operands<T>& in, float (&all)[kSplitK][kGroupSlots][kOutputs]) {
    auto& out = all[in.warp];
    constexpr int kRows = kOutputs / 8;
    constexpr int kStep = kStreamVectors * 32;
    const T* x = in.input(in.row);
    const T* weights[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = in.weights(in.row + 8 * r);
    float accumulators[kRows / 2][4] = {};
#pragma unroll 1
    for (int64_t first = in.warp * kStep; first < in.size_k(); first += kStreamWarps * kStep) {
      uint4 a[kStreamVectors][kRows];
      uint4 b[kStreamVectors];
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
        const int64_t at = first + v * 32 + in.quarter * 8;
#pragma unroll
        for (int r = 0; r < kRows; ++r) a[v][r] = load_once_if(at < in.size_k(), weights[r], at);
      }
      in.await_rows();
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
        const int64_t at = first + v * 32 + in.quarter * 8;
        b[v] = load_if<uint4>(at < in.size_k(), x, at);
      }
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
#pragma unroll
        for (int r = 0; r < kRows; r += 2) {
          mma<T>(accumulators[r / 2], {a[v][r].x, a[v][r + 1].x, a[v][r].y, a[v][r + 1].y}, b[v].x,
                 b[v].y);
          mma<T>(accumulators[r / 2], {a[v][r].z, a[v][r + 1].z, a[v][r].w, a[v][r + 1].w}, b[v].z,
                 b[v].w);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i)
      out[2 * in.quarter + i % 2][in.row + i / 2 * 8] = accumulators[i / 4][i % 4];
  }
};

/// This uses tensor cores on aligned 16-bit [in, out] weights. A lane loads eight outputs at four
/// places of K, and regroups them into pairs along K.
template <class T>
struct MnMajorMainloop {
  static constexpr int kSplitK = kStreamWarps;
  static constexpr int kBlocksPerSm = kStreamBlocksPerSm;
  static constexpr int kOutputs = 64;

  __device__ static void run(const Operands<T>& in, float (&all)[kSplitK][kGroupSlots][kOutputs]) {
    auto& out = all[in.warp];
    constexpr int kStep = kStreamVectors * 16;
    const T* x = in.input(in.row);
    const T* weights = in.weights(in.row * 8);
    float accumulators[4][4] = {};
#pragma unroll 1
    for (int64_t first = in.warp * kStep; first < in.size_k(); first += kStreamWarps * kStep) {
      uint4 a[kStreamVectors][4];
      uint64_t b[kStreamVectors];
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
        const int64_t at = first + v * 16 + in.quarter * 4;
#pragma unroll
        for (int d = 0; d < 4; ++d)
          a[v][d] = load_once_if(at < in.size_k(), weights, (at + d) * in.job.linear.weight.stride);
      }
      in.await_rows();
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
        const int64_t at = first + v * 16 + in.quarter * 4;
        b[v] = load_if<uint64_t>(at < in.size_k(), x, at);
      }
#pragma unroll
      for (int v = 0; v < kStreamVectors; ++v) {
        const auto multiply = [&](float(&sum)[4], uint32_t d0, uint32_t d1, uint32_t d2,
                                  uint32_t d3) {
          mma<T>(sum, {lows(d0, d1), highs(d0, d1), lows(d2, d3), highs(d2, d3)},
                 static_cast<uint32_t>(b[v]), static_cast<uint32_t>(b[v] >> 32));
        };
        multiply(accumulators[0], a[v][0].x, a[v][1].x, a[v][2].x, a[v][3].x);
        multiply(accumulators[1], a[v][0].y, a[v][1].y, a[v][2].y, a[v][3].y);
        multiply(accumulators[2], a[v][0].z, a[v][1].z, a[v][2].z, a[v][3].z);
        multiply(accumulators[3], a[v][0].w, a[v][1].w, a[v][2].w, a[v][3].w);
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i)
      out[2 * in.quarter + i % 2][in.row * 8 + i / 2] = accumulators[i / 4][i % 4];
  }

 private:
  __device__ static uint32_t lows(uint32_t a, uint32_t b) { return (a & 0xffff) | b << 16; }
  __device__ static uint32_t highs(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xffff0000); }
};

/// This uses plain arithmetic, for float32 and for any shape. kAligned is for aligned float32 [out,
/// in] weights.
template <class T, bool kAligned>
struct PlainMainloop {
  static constexpr int kSplitK = kStreamWarps;
  static constexpr int kBlocksPerSm = kStreamBlocksPerSm;
  static constexpr int kOutputs = 32;

  __device__ static void run(const Operands<T>& in, float (&all)[kSplitK][kGroupSlots][kOutputs]) {
    auto& out = all[in.warp];
    constexpr int kRows = kOutputs / 8;
    const T* weights[kRows];
    const T* x[kGroupSlots];
#pragma unroll
    for (int r = 0; r < kRows; ++r) weights[r] = in.weights(in.row + 8 * r);
#pragma unroll
    for (int member = 0; member < kGroupSlots; ++member) x[member] = in.input(member);
    float accumulators[kGroupSlots][kRows] = {};
    in.await_rows();
#pragma unroll 1
    for (int64_t at = in.warp * 16 + in.quarter * 4; at < in.size_k(); at += kStreamWarps * 16) {
      Wide<float> a[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const Linear& linear = in.job.linear;
        a[r] = !kAligned && linear.packed.is_present
                   ? dequantize_four(linear.packed, in.expert,
                                     in.tile.output_or(in.row + 8 * r, -1), at)
                   : load_four(weights[r], at, linear.transposed ? linear.weight.stride : 1,
                               in.size_k());
      }
#pragma unroll
      for (int member = 0; member < kGroupSlots; ++member) {
        if (x[member] == nullptr) break;
        const Wide<float> b = load_four(x[member], at, 1, in.size_k());
#pragma unroll
        for (int i = 0; i < 4 * kRows; ++i)
          accumulators[member][i % kRows] += a[i % kRows].values[i / kRows] * b.values[i / kRows];
      }
    }
#pragma unroll
    for (int i = 0; i < kGroupSlots * kRows; ++i) {
      if (x[i / kRows] == nullptr) break;
      float sum = accumulators[i / kRows][i % kRows];
      sum = sum_of_lanes(sum, 4);
      if (in.quarter == 0) out[i / kRows][in.row + i % kRows * 8] = sum;
    }
  }

 private:
  __device__ static Wide<float> dequantize_four(const Packed& packed, int32_t expert, int64_t row,
                                                int64_t col) {
    Wide<float> wide{};
    if (row < 0) return wide;
    packed.dequantize(expert, static_cast<int32_t>(row), static_cast<int32_t>(col),
                      static_cast<int>(lesser<int64_t>(packed.cols - col, 4)), Widen{},
                      [&](int i, float value) { wide.values[i] = widen(narrow<T>(value)); });
    return wide;
  }

  __device__ static Wide<float> load_four(const T* base, int64_t at, int64_t stride, int size_k) {
    if constexpr (kAligned) {
      return Wide<float>(load_if<uint4>(true, base, at));
    } else {
      Wide<float> wide;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        wide.values[i] = widen(load_if<T>(at + i < size_k, base, (at + i) * stride));
      return wide;
    }
  }
};

}  // namespace tokenyard::detail::cuda
