// These pass values between the lanes of a warp, and pick values out of words.
#pragma once

#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }

__device__ __forceinline__ uint32_t word_of(const uint4& vector, int i) {
  return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w;
}

template <class T>
__device__ __forceinline__ float half_of(uint32_t word, int half) {
  return widen(T{static_cast<uint16_t>(word >> half * 16)});
}

/// This sums over each aligned run of `lanes` lanes, and gives all of them the same bits.
template <class T>
__device__ __forceinline__ T sum_of_lanes(T value, int lanes = kWarp) {
#pragma unroll
  for (int mask = 1; mask < kWarp; mask *= 2) {
    if (mask < lanes) value += shuffle_xor(value, mask);
  }
  return value;
}

/// This gives each lane the largest value in its aligned run of `lanes` lanes. None may be NaN.
template <class T>
__device__ __forceinline__ T max_of_lanes(T value, int lanes = kWarp) {
  for (int mask = 1; mask < lanes; mask *= 2) value = greater(value, shuffle_xor(value, mask));
  return value;
}

/// Two lanes whose numbers differ by `mask` transpose their values: the lower one gets both
/// `first`s, and the upper one both `second`s. The whole warp must call this.
template <class T>
__device__ __forceinline__ void swap_across(int mask, T& first, T& second) {
  const bool is_upper = (lane() & mask) != 0;
  const T taken = shuffle_xor(is_upper ? first : second, mask);
  first = is_upper ? taken : first;
  second = is_upper ? second : taken;
}

}  // namespace tokenyard::detail::cuda
