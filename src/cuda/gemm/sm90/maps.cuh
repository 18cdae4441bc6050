// A tensor map describes a stack of matrices to TMA.
#pragma once

#include <cuda.h>

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/gemm/sm90/pipeline.cuh"
#include "cuda/runtime/status.h"

namespace tokenyard::detail::cuda::sm90 {

/// TMA copies this much at a time. A row has 64 or 128 bytes.
struct BoxShape {
  uint32_t rows = kBox;
  uint32_t row_bytes = kRowBytes;
  /// The box's rows lie this far apart in the matrix.
  uint32_t row_step = 1;
  bool is_swizzled = true;
};

/// This describes `parts` matrices like `first`, of bytes or 16-bit values. An absent matrix gets
/// an empty map.
inline CUtensorMap map_of(const ConstMatrix& first, BoxShape box = {}, int64_t parts = 1,
                          int64_t part_stride = 0) {
  // The driver is asked for this function, so that nothing links to its library.
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                                cudaEnableDefault));
#else
    check_cuda(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif
    if (function == nullptr) fail(cudaErrorInsufficientDriver);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  CUtensorMap map{};
  if (first.data == nullptr) return map;
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes{wide(first.cols), wide(first.rows), wide(parts)};
  const auto size = static_cast<uint32_t>(size_of(first.dtype));
  const std::array strides{wide(size * first.stride),
                           wide(size * (parts > 1 ? part_stride : first.stride))};
  const std::array<cuuint32_t, 3> extents{box.row_bytes / size, box.rows * box.row_step, 1};
  const std::array<cuuint32_t, 3> steps{1, box.row_step, 1};
  const auto swizzle =
      box.row_bytes == kRowBytes ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B;
  const CUresult status = encode(
      &map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(first.data), sizes.data(), strides.data(), extents.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, box.is_swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("tokenyard: CUDA could not describe a matrix to TMA: error " +
                             std::to_string(status));
  }
  return map;
}

}  // namespace tokenyard::detail::cuda::sm90
