#include "core/device_info.h"

#include <array>
#include <mutex>

#include "cuda/runtime/status.h"

namespace tokenyard::detail {
namespace {

DeviceInfo ask(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    cuda::check_cuda(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                         attribute(cudaDevAttrComputeCapabilityMinor);
  return {.capability = capability,
          .multiprocessors = attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .runs_sm90_gemms = TOKENYARD_HAS_SM90 && capability == 90};
}

}  // namespace

DeviceInfo device_info() {
  static std::array<std::once_flag, cuda::kKnownDevices> asked;
  static std::array<DeviceInfo, cuda::kKnownDevices> known;
  const int device = cuda::current_device();
  if (device >= cuda::kKnownDevices) return ask(device);
  std::call_once(asked[device], [&] { known[device] = ask(device); });
  return known[device];
}

}  // namespace tokenyard::detail
