// Describes a job's matrices to the copy engine.
#pragma once

#include <cuda.h>

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/gemm/sm90/patch.cuh"
#include "cuda/runtime/status.h"

namespace tokenyard::detail::cuda::sm90 {

/// `parts` matrices like `first`, of bytes, or of 16-bit values, which are swizzled. An absent
/// matrix gets an empty map.
inline CUtensorMap map_of(const ConstMatrix& first, int box_rows, int64_t parts = 1,
                          int64_t part_stride = 0, int64_t box_cols = kPanel) {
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
  const int64_t size = size_of(first.dtype);
  const std::array strides{wide(size * first.stride),
                           wide(size * (parts > 1 ? part_stride : first.stride))};
  const std::array<cuuint32_t, 3> box{static_cast<cuuint32_t>(box_cols),
                                      static_cast<cuuint32_t>(box_rows), 1};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  const CUresult status =
      encode(&map, size == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
             const_cast<void*>(first.data), sizes.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE,
             size == 1 ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error(
        "tokenyard: CUDA could not describe a matrix to the copy engine: error " +
        std::to_string(status));
  }
  return map;
}

/// Halves are two parts, so that a box stops at the end of either.
inline CUtensorMap map_like_pre(const GemmJob& job, ConstMatrix matrix, int box_rows) {
  if (job.activation.layout != Activation::Layout::kHalves) return map_of(matrix, box_rows);
  matrix.cols /= 2;
  return map_of(matrix, box_rows, 2, matrix.cols);
}

/// A box is a panel, or its codes.
inline CUtensorMap map_of_weight(const Linear& linear, int32_t experts) {
  const Packed& packed = linear.packed;
  if (!packed.is_present) return map_of(linear.weight, kPanel, experts, linear.expert_stride);
  return map_of(packed.codes, kPanel, experts, packed.expert_stride,
                kPanel / packed.codes_per_byte);
}

inline Maps maps_of(const GemmJob& job) {
  const int32_t experts = job.schedule.num_experts;
  if (job.epilogue == Epilogue::kWeightGradient) {
    return {.b = map_of(job.right, kPanel),
            .out = map_of(job.out, kPanel, experts, job.out_stride)};
  }
  const bool reads_pre = job.epilogue == Epilogue::kActivateBackward;
  return {.rows = map_of(job.gathers ? ConstMatrix() : job.rows, kPanel),
          .b = map_of_weight(job.linear, experts),
          .low_rows = map_of(job.low_rows, kPanel),
          .low_b = map_of_weight(job.low_linear, experts),
          .out = map_of(job.out, kPatchRows),
          .pre = map_like_pre(job, job.pre, reads_pre ? kPanel : kPatchRows),
          .grad_pre = map_like_pre(job, job.grad_pre, kPatchRows)};
}

}  // namespace tokenyard::detail::cuda::sm90
