// These serve kernels that treat the grid as one line of threads.
#pragma once

#include <cstdint>

#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

__device__ __forceinline__ int64_t grid_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

/// This sets an array to -1. The whole grid shares the work.
__device__ __forceinline__ void fill_blank(int32_t* data, int32_t size) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = grid_index(); i < size; i += step) data[i] = -1;
}

}  // namespace tokenyard::detail::cuda
