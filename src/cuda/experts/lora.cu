#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/tuning.h"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

/// A block takes some of one expert's elements, in the order of `out`'s rows.
__global__ void __launch_bounds__(kThreads) copy_factor_kernel(CopyFactorJob job, uint32_t blocks) {
  const uint32_t expert = blockIdx.x / blocks;
  const uint32_t first = blockIdx.x % blocks * kThreads * kPerThread + threadIdx.x;
  uint32_t rows[kPerThread];
  uint32_t cols[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    rows[i] = (first + i * kThreads) / static_cast<uint32_t>(job.out.cols);
    cols[i] = (first + i * kThreads) % static_cast<uint32_t>(job.out.cols);
  }
  await_inputs();
  visit_float(job.out.dtype, [&](auto type) {
    using T = decltype(type);
    Sum<T> values[kPerThread];
    load_floats(
        elements_of(job.in), values,
        [&](int i) { return rows[i] < job.in.rows && cols[i] < job.in.cols; },
        [&](int i) {
          return place_in(job.in, expert, rows[i], job.order.column(static_cast<int32_t>(cols[i])));
        });
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) {
      if (rows[i] < job.out.rows)
        static_cast<T*>(job.out.data)[place_in(job.out, expert, rows[i], cols[i])] =
            narrow<T>(values[i]);
    }
  });
}

}  // namespace
}  // namespace cuda

void backend::copy_factor(const Cuda& device, const CopyFactorJob& job) {
  using namespace cuda;
  const int64_t blocks = ceil_div(job.out.rows * job.out.cols, kThreads * kPerThread);
  launch<copy_factor_kernel>(device, job.num_experts * blocks, kThreads, job,
                             static_cast<uint32_t>(blocks));
}

}  // namespace tokenyard::detail
