// This file launches a streamed product, and the two small kernels that may come before it.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/words.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

__global__ void __launch_bounds__(kGroupingThreads) group_kernel(StreamJob job) {
  list_in_block(job);
}

constexpr int kLowRankThreads = 256;

/// A block makes one of `job.low`: a slot's input times one row of a.
__global__ void __launch_bounds__(kLowRankThreads) low_rank_kernel(StreamJob job) {
  constexpr int kBatch = 8;
  __shared__ float of_warps[kLowRankThreads / kWarp];
  const ConstFactor& a = job.linear.lora.a;
  const auto slot = static_cast<int32_t>(blockIdx.x / static_cast<uint32_t>(a.rows));
  const uint32_t row = blockIdx.x % static_cast<uint32_t>(a.rows);
  if (job.is_first) await_inputs();
  const int32_t expert = job.expert(slot);
  float sum = 0;
  for (int64_t first = threadIdx.x; expert >= 0 && first < a.cols;
       first += kBatch * kLowRankThreads) {
    const auto col = [&](int i) { return first + i * kLowRankThreads; };
    const auto is_inside = [&](int i) { return col(i) < a.cols; };
    float factors[kBatch];
    float inputs[kBatch];
    load_floats(elements_of(a), factors, is_inside,
                [&](int i) { return place_in(a, expert, row, col(i)); });
    await_inputs();
    load_floats(job.in, inputs, is_inside,
                [&](int i) { return slot / job.slots_per_row * job.in.stride + col(i); });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += factors[i] * inputs[i];
  }
  await_inputs();
  sum = sum_of_lanes(sum);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kLowRankThreads / kWarp; ++warp) sum += of_warps[warp];
  job.low[blockIdx.x] = job.linear.lora.scale * sum;
}

}  // namespace
}  // namespace cuda

void backend::stream(const Cuda& device, const StreamJob& job, Kernel kernel) {
  using namespace cuda;
  if (job.is_first && lists_groups(job) && kernel != Kernel::kWideTeamStream) {
    const int64_t threads = lesser<int64_t>(round_up(job.num_slots(), kWarp), kGroupingThreads);
    launch<group_kernel>(device, 1, static_cast<int>(threads), job);
  }
  launch<low_rank_kernel>(device, job.num_slots() * job.linear.lora.a.rows, kLowRankThreads, job);
  visit_float(job.in.dtype, [&]<class T>(T) {
    if constexpr (TOKENYARD_HAS_SM90 && sizeof(T) == 2) {
      if (kernel == Kernel::kWideTeamStream) {
        return visit_format(job.linear.packed.format, [&]<class Format>(Format) {
          wide_team_stream<T, Format>(device, job, kernel);
        });
      }
    }
    if constexpr (sizeof(T) == 2) {
      if (kernel == Kernel::kPackedStream || kernel == Kernel::kTeamStream) {
        return visit_format(job.linear.packed.format, [&]<class Format>(Format) {
          packed_stream<T, Format>(device, job, kernel);
        });
      }
    }
    if constexpr (sizeof(T) <= 4) return dense_stream<T>(device, job, kernel);
    lacks_form(kernel);
  });
}

}  // namespace tokenyard::detail
