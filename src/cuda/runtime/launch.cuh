// The one place that launches kernels. tests/cpp/emulator has a host twin of this file.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>

#include "cuda/common/tuning.h"
#include "cuda/runtime/block.h"
#include "cuda/runtime/status.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

/// Sets a kernel up on its first launch. Returns whether the code that the current device runs for
/// it waits in await_inputs(). The device's own version would not tell: a new GPU may be running
/// PTX that was built for an old one.
template <auto Kernel>
bool prepare(bool has_dynamic_shared) {
  static std::array<std::atomic<int>, 64> ptx_versions{};
  int device = 0;
  check_cuda(cudaGetDevice(&device));
  if (device >= std::ssize(ptx_versions)) return false;
  std::atomic<int>& version = ptx_versions[device];
  if (version == 0) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, Kernel));
    if (has_dynamic_shared)
      check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      kMostSharedBytes));
    if (has_dynamic_shared || attributes.sharedSizeBytes >= kCarveoutFromBytes) {
      check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      kCarveoutPercent));
    }
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

/// Uses programmatic dependent launch where it exists: the kernel's blocks are placed while its
/// predecessor drains, which hides about half of a small kernel's cost.
template <auto Kernel, class... Args>
void launch(const Cuda& device, int64_t blocks, Block block, const Args&... args) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int32_t>::max()) check_cuda(cudaErrorInvalidConfiguration);
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(block.threads));
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream);
  config.attrs = &early;
  config.numAttrs = prepare<Kernel>(block.shared_bytes > 0) ? 1 : 0;
  check_cuda(cudaLaunchKernelEx(&config, Kernel, args...));
}

}  // namespace tokenyard::detail::cuda
