#pragma once

#include <cuda_runtime.h>

namespace tokenyard::detail::cuda {

/// Throws std::runtime_error, with the fix if it is known.
[[noreturn]] void fail(cudaError_t status);

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(status);
}

}  // namespace tokenyard::detail::cuda
