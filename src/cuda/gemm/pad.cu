// This kernel copies rows that are no multiple of 16 bytes to aligned ones. A thread writes a
// vector.
#include "core/backend.h"
#include "cuda/common/columns.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads) pad_kernel(PadJob job, uint32_t blocks_per_expert) {
  const auto vectors = static_cast<uint32_t>(job.out.stride / kPerVector<T>);
  const uint64_t index = uint64_t{blockIdx.x % blocks_per_expert} * kThreads + threadIdx.x;
  const auto place = static_cast<int32_t>(blockIdx.x / blocks_per_expert);
  const auto row = static_cast<int64_t>(index / vectors);
  await_inputs();
  if (blockIdx.x == 0) job.experts.list_tiles(static_cast<int32_t>(threadIdx.x), kThreads);
  if (row >= job.rows() || job.experts.skips(job.experts.first + place)) return;
  const ConstMatrix from = job.from.of(job.experts.first + place);
  const Columns<T, false> columns(index - row * vectors, 0, 1, from.cols);
  const int64_t source = job.gathers ? job.experts.whole.tokens[row] : row;
  if (job.gathers && columns.index(0) == 0)
    job.experts.whole.own_rows[row] = source < 0 ? -1 : static_cast<int32_t>(row);
  if (source < 0) return;
  uint4 vector = columns.load(from, source).vector();
  T values[kPerVector<T>];
  memcpy(values, &vector, kVectorBytes);
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) values[i] = columns.has(i) ? values[i] : T{};
  memcpy(&vector, values, kVectorBytes);
  *reinterpret_cast<uint4*>(row_of<T>(job.out, place * from.rows + row) + columns.index(0)) =
      vector;
}

template <class T>
void launch_pad(const Cuda& device, const PadJob& job) {
  const int64_t rows = job.rows();
  const int64_t blocks = ceil_div(rows * job.out.stride / kPerVector<T>, kThreads);
  launch<pad_kernel<T>>(device, blocks * (job.out.rows / rows), kThreads, job,
                        static_cast<uint32_t>(blocks));
}

}  // namespace
}  // namespace cuda

void backend::pad(const Cuda& device, const PadJob& job) {
  size_of(job.out.dtype) == 2 ? cuda::launch_pad<Half>(device, job)
                              : cuda::launch_pad<float>(device, job);
}

}  // namespace tokenyard::detail
