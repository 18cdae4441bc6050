#include "cuda/runtime/status.h"

#include <stdexcept>
#include <string>

#include "tokenyard/detail/cuda_status.h"

namespace tokenyard::detail {
namespace {

std::string dotted(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

std::string advice(cudaError_t status) {
  if (status == cudaErrorNoKernelImageForDevice) return "; rebuild with this GPU in CUDAARCHS";
  if (status != cudaErrorInsufficientDriver && status != cudaErrorUnsupportedPtxVersion &&
      status != cudaErrorCallRequiresNewerDriver)
    return "";
  const auto [runtime, driver] = cuda_versions();
  const std::string built = "; tokenyard was built with CUDA " + dotted(runtime);
  if (driver == 0) return built + ", but no NVIDIA driver was found. Install one.";
  return built + ", but the driver supports only " + dotted(driver) +
         ". Upgrade the driver, or build tokenyard again with an nvcc of that version or older.";
}

}  // namespace

void cuda::fail(cudaError_t status) {
  cudaGetLastError();  // It is reported here, so the next caller should not see it again.
  throw std::runtime_error(std::string("tokenyard: CUDA error: ") + cudaGetErrorString(status) +
                           advice(status));
}

CudaVersions cuda_versions() {
  CudaVersions versions{.runtime = CUDART_VERSION};
  cudaDriverGetVersion(&versions.driver);
  return versions;
}

void check_cuda_is_usable() {
  size_t free = 0;
  size_t total = 0;
  const cudaError_t status = cudaMemGetInfo(&free, &total);  // A stream capture allows this call.
  if (status != cudaErrorMemoryAllocation) cuda::check_cuda(status);
}

}  // namespace tokenyard::detail
