// This kernel puts rows of 16-bit values into a KOrder. A thread writes one vector, and the four
// threads of a run read before any of them writes, so the rows may be reordered in place.
#include "cuda/common/tuning.h"
#include "cuda/gemm/kernels.h"
#include "cuda/ptx/intrinsics.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {
namespace {

constexpr int kThreads = 256;

template <int kCodesPerByte>
__global__ void __launch_bounds__(kThreads)
    reorder_kernel(ConstMatrix in, const int32_t* sources, Matrix out) {
  const auto vectors = static_cast<uint32_t>(out.cols / 8);
  const uint64_t index = uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const auto row = static_cast<int64_t>(index / vectors);
  const auto first = static_cast<int32_t>(index % vectors * 8);
  await_inputs();
  const int64_t source = row >= out.rows ? -1 : sources != nullptr ? sources[row] : row;
  uint16_t values[8] = {};
#pragma unroll
  for (int i = 0; i < 8 && source >= 0; ++i)
    values[i] = row_of<uint16_t>(in, source)[KOrder{kCodesPerByte}.column(first + i)];
  uint4 vector;
  memcpy(&vector, values, sizeof(vector));
  __syncwarp();
  if (row < out.rows) *reinterpret_cast<uint4*>(row_of<uint16_t>(out, row) + first) = vector;
}

}  // namespace

void reorder(const Cuda& device, const GemmJob& job) {
  const int32_t* sources = job.gathers ? job.schedule.tokens : nullptr;
  const int64_t blocks = ceil_div(job.out.rows * job.out.cols / 8, kThreads);
  job.out_order.codes_per_byte == 2
      ? launch<reorder_kernel<2>>(device, blocks, kThreads, job.rows, sources, job.out)
      : launch<reorder_kernel<1>>(device, blocks, kThreads, job.rows, sources, job.out);
}

}  // namespace tokenyard::detail::cuda
