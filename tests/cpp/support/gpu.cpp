// The real CUDA back end, on pinned host memory.
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>

#include "support/backends.h"

namespace tokenyard::test {
namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

std::vector<Backend> backends() { return {{"cuda", Cuda{}}}; }

std::string unavailable() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0 ? "" : "needs a GPU";
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, std::max<size_t>(bytes, 1)));
  return memory;
}

void release(void* memory) { cudaFreeHost(memory); }
void synchronize() { check(cudaDeviceSynchronize()); }

}  // namespace tokenyard::test
