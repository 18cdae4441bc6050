// These round rows to e4m3. A thread has the adjacent columns that make one vector of codes.
#pragma once

#include <cfloat>

#include "cuda/common/columns.cuh"
#include "cuda/common/words.cuh"

namespace tokenyard::detail::cuda {

constexpr int kCodes = kPerVector<uint8_t>;

/// Columns beyond the row's end read as zero.
template <class T, bool kAligned>
__device__ void load_columns(const T* row, int64_t first, int64_t hidden, float (&values)[kCodes]) {
  T stored[kCodes] = {};
  if constexpr (kAligned) {
    uint4 vectors[sizeof(T)] = {};
#pragma unroll
    for (int v = 0; v < int{sizeof(T)}; ++v) {
      if (first < hidden)
        vectors[v] = load_last_use(reinterpret_cast<const uint4*>(row + first) + v);
    }
    memcpy(stored, vectors, sizeof(stored));
  } else {
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      if (first + i < hidden) stored[i] = row[first + i];
    }
  }
#pragma unroll
  for (int i = 0; i < kCodes; ++i) values[i] = static_cast<float>(widen(stored[i]));
}

/// This is the bits of the largest magnitude in `block` columns. As integers, these put NaN above
/// infinity. The whole warp must call this.
__device__ __forceinline__ uint32_t largest_of_block(const float (&values)[kCodes], int block) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : values) largest = greater(largest, bits_of_float(value) & 0x7fffffffU);
  return max_of_lanes(largest, block / kCodes);
}

/// This is a block's scale in an FP8 product. It passes NaN on, and its inverse is finite.
__device__ __forceinline__ float rounding_scale(float largest) {
  const float scale = largest * (1.0F / 448);
  return scale < FLT_MIN ? FLT_MIN : scale;
}

__device__ __forceinline__ uint4 encode(const float (&values)[kCodes], float factor) {
  const auto pair = [&](int i) { return to_e4m3_pair(values[i] * factor, values[i + 1] * factor); };
  const auto word = [&](int i) { return pair(i) | pair(i + 2) << 16; };
  return {word(0), word(4), word(8), word(12)};
}

}  // namespace tokenyard::detail::cuda
