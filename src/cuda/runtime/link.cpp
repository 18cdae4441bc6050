// A GPU's link copies on a stream of its own, by the copy engines, which need no multiprocessor.
#include <optional>
#include <stdexcept>
#include <vector>

#include "core/backend.h"
#include "core/check.h"
#include "cuda/runtime/status.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

class OnDevice {
 public:
  explicit OnDevice(int device) { cudaGetDevice(&before_), cudaSetDevice(device); }
  ~OnDevice() { cudaSetDevice(before_); }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int before_ = 0;
};

class CudaLink : public Link {
 public:
  CudaLink() {
    check_cuda(cudaStreamCreateWithFlags(&copies_, cudaStreamNonBlocking));
    check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }

  ~CudaLink() override {
    const OnDevice own(device_);
    cudaDeviceSynchronize();
    for (void* host : pinned_) cudaHostUnregister(host);
    cudaEventDestroy(event_);
    cudaStreamDestroy(copies_);
  }

  void pin(std::span<const std::byte> host) override {
    const OnDevice own(device_);
    void* start = const_cast<std::byte*>(host.data());
    const cudaError_t status =
        cudaHostRegister(start, host.size(), cudaHostRegisterPortable | cudaHostRegisterMapped);
    if (status == cudaSuccess) return pinned_.push_back(start);
    cudaGetLastError();
    throw std::runtime_error(
        message("ExpertCache", std::ssize(host), " bytes of host memory could not be pinned (",
                cudaGetErrorString(status),
                "). Free host memory, raise its locking limit, or pack the experts in fewer bits"));
  }

  [[nodiscard]] const std::byte* mapped(const std::byte* host) const override {
    cudaPointerAttributes attributes{};
    check_cuda(cudaPointerGetAttributes(&attributes, host));
    const bool is_known = attributes.type != cudaMemoryTypeUnregistered;
    return is_known ? static_cast<const std::byte*>(attributes.devicePointer) : nullptr;
  }

  bool enter(const Device& device) override {
    if (current_device() != device_)
      Check("ExpertCache").fail("the call is on another GPU than the cache");
    cudaStream_t stream = stream_of(device);
    cudaStreamCaptureStatus status{};
    check_cuda(cudaStreamIsCapturing(stream, &status));
    if (status != cudaStreamCaptureStatusNone) return false;
    if (last_ && *last_ != stream) order(*last_, stream);
    last_ = stream;
    return true;
  }

  void start_copies(const Device& device) override { order(stream_of(device), copies_); }
  void await_copies(const Device& device) override { order(copies_, stream_of(device)); }

  void copy(const Matrix& to, const ConstMatrix& from) override {
    check_cuda(cudaMemcpy2DAsync(to.data, to.stride, from.data, from.stride, to.cols, to.rows,
                                 cudaMemcpyDefault, copies_));
  }

  [[nodiscard]] int64_t read(const int64_t* on_device) const override {
    const OnDevice own(device_);
    int64_t value = 0;
    check_cuda(cudaDeviceSynchronize());
    check_cuda(cudaMemcpy(&value, on_device, sizeof(value), cudaMemcpyDefault));
    return value;
  }

 private:
  static cudaStream_t stream_of(const Device& device) {
    return static_cast<cudaStream_t>(std::get<Cuda>(device).stream);
  }

  void order(cudaStream_t first, cudaStream_t second) {
    check_cuda(cudaEventRecord(event_, first));
    check_cuda(cudaStreamWaitEvent(second, event_));
  }

  int device_ = current_device();
  cudaStream_t copies_ = nullptr;
  cudaEvent_t event_ = nullptr;
  std::optional<cudaStream_t> last_;
  std::vector<void*> pinned_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Link> backend::open_link(const Cuda& /*device*/) {
  return std::make_unique<cuda::CudaLink>();
}

}  // namespace tokenyard::detail
