// This is the one place that launches kernels. tests/cpp/emulator has a host twin of this file.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>

#include "core/device_info.h"
#include "cuda/runtime/block.h"
#include "cuda/runtime/status.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

/// Kernels with this much shared memory all split L1 the same way. A busy multiprocessor cannot
/// change its split, so a kernel that launched early would crowd onto the few idle ones.
constexpr int kCarveoutFromBytes = 4096;
constexpr int kCarveoutPercent = 50;

/// This sets a kernel up on its first launch. It returns whether the code that the current device
/// runs for it waits in await_inputs(). The device's own version would not tell: a new GPU may be
/// running PTX that was built for an old one.
template <auto Kernel>
bool prepare(const Block& block) {
  static std::array<std::atomic<int>, kKnownDevices> ptx_versions{};
  std::atomic<int> unknown = 0;
  const int device = current_device();
  std::atomic<int>& version = device < kKnownDevices ? ptx_versions[device] : unknown;
  if (version == 0) {
    cudaFuncAttributes attributes{};
    check_cuda(cudaFuncGetAttributes(&attributes, Kernel));
    const auto fixed_bytes = static_cast<int>(attributes.sharedSizeBytes);
    if (block.shared_bytes > 0) {
      check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      device_info().shared_bytes - fixed_bytes));
    }
    if (block.shared_bytes > 0 || fixed_bytes >= kCarveoutFromBytes) {
      check_cuda(cudaFuncSetAttribute(Kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                      block.prefers_shared ? 100 : kCarveoutPercent));
    }
    version = attributes.ptxVersion;
  }
  return version >= 90;
}

/// This uses programmatic dependent launch where it exists: the kernel's blocks are placed while
/// its predecessor drains, which hides about half of a small kernel's cost.
template <auto Kernel, class... Args>
void launch(const Cuda& device, int64_t blocks, Block block, const Args&... args) {
  if (blocks == 0) return;
  if (blocks > std::numeric_limits<int32_t>::max()) check_cuda(cudaErrorInvalidConfiguration);
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(block.cluster), 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(blocks));
  config.blockDim = dim3(static_cast<unsigned>(block.threads));
  config.dynamicSmemBytes = block.shared_bytes;
  config.stream = static_cast<cudaStream_t>(device.stream);
  config.attrs = attributes.data();
  config.numAttrs = prepare<Kernel>(block) ? (block.cluster > 1 ? 2 : 1) : 0;
  check_cuda(cudaLaunchKernelEx(&config, Kernel, args...));
}

}  // namespace tokenyard::detail::cuda
