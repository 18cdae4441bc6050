#pragma once

#include <cuda_runtime.h>

namespace tokenyard::detail::cuda {

/// Throws std::runtime_error, with the fix if it is known.
[[noreturn]] void fail(cudaError_t status);

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) fail(status);
}

/// What is learned of a device is remembered for this many.
constexpr int kKnownDevices = 64;

inline int current_device() {
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  return device;
}

}  // namespace tokenyard::detail::cuda
