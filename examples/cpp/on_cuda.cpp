// A round trip on a CUDA stream. The calls only queue work, so they can be captured in a graph too.
#include <cuda_runtime.h>
#include <tokenyard/tokenyard.h>

#include <cstddef>
#include <cstdint>
#include <iostream>
#include <span>
#include <stdexcept>
#include <vector>

namespace ty = tokenyard;
using ty::DType;

constexpr int64_t kTokens = 3;
constexpr int64_t kChoices = 2;
constexpr int64_t kExperts = 4;
constexpr int64_t kHidden = 2;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

/// Memory that lasts until the program ends.
template <class T>
std::span<T> on_gpu(size_t count) {
  T* data = nullptr;
  check(cudaMalloc(&data, count * sizeof(T)));
  return {data, count};
}

template <class T>
T* upload(const std::vector<T>& values, cudaStream_t stream) {
  const std::span<T> copy = on_gpu<T>(values.size());
  check(cudaMemcpyAsync(copy.data(), values.data(), copy.size_bytes(), cudaMemcpyHostToDevice,
                        stream));
  return copy.data();
}

int main() try {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const ty::Device device = ty::Cuda{stream};
  const ty::ConstMatrix x(upload<float>({1, 2, 3, 4, 5, 6}, stream), DType::kFloat32, kTokens,
                          kHidden);
  const ty::ConstMatrix ids(upload<int32_t>({3, 1, 0, 2, 1, -1}, stream), DType::kInt32, kTokens,
                            kChoices);

  const ty::PlanOptions options{.capacity = 1};  // expert 1 drops its second token
  const int64_t num_rows = ty::plan_num_rows(kTokens, kChoices, kExperts, options);
  const ty::Plan plan{.num_tokens = kTokens,
                      .k = kChoices,
                      .rows = on_gpu<int32_t>(kTokens * kChoices),
                      .sources = on_gpu<int32_t>(num_rows),
                      .counts = on_gpu<int32_t>(kExperts),
                      .offsets = on_gpu<int32_t>(kExperts + 1),
                      .demand = on_gpu<int32_t>(kExperts)};
  const ty::Scratch scratch =
      on_gpu<std::byte>(ty::plan_scratch_bytes(device, kTokens, kChoices, kExperts, options));
  const ty::Matrix rows(on_gpu<float>(num_rows * kHidden).data(), DType::kFloat32, num_rows,
                        kHidden);
  const ty::Matrix out(on_gpu<float>(kTokens * kHidden).data(), DType::kFloat32, kTokens, kHidden);

  ty::plan(device, ids, kExperts, plan, scratch, options);
  ty::dispatch(device, x, plan, rows);  // a model would run its experts on the rows here
  ty::combine(device, rows, plan, out);

  std::vector<float> result(kTokens * kHidden);
  check(cudaMemcpyAsync(result.data(), out.data, result.size() * sizeof(float),
                        cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  for (const float value : result) std::cout << value << ' ';
  std::cout << "on the GPU\n";
  return result == std::vector<float>{2, 4, 6, 8, 0, 0} ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
