// A LoRA beside a stream product. Its factors are read where they lie, in any dtype and strides.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/scalars.cuh"
#include "cuda/gemm/stream/warp_sums.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {

constexpr int kLowRankThreads = 256;

/// A block makes one of `job.low`: a slot's input times one row of a.
static __global__ void __launch_bounds__(kLowRankThreads) low_rank_kernel(StreamJob job) {
  constexpr int kBatch = 8;
  __shared__ float of_warps[kLowRankThreads / kWarp];
  const ConstFactor& a = job.lora.a;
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
  for (int mask = 1; mask < kWarp; mask *= 2) sum += shuffle_xor(sum, mask);
  if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kLowRankThreads / kWarp; ++warp) sum += of_warps[warp];
  job.low[blockIdx.x] = job.lora.scale * sum;
}

/// Adds b times `job.low` to a tile's sums. Four lanes share each. The whole block must call it.
template <int kOutputs>
__device__ void add_low_rank(const StreamJob& job, const Group& group, const OutputRun& tile,
                             float (&sums)[kGroupSlots][kOutputs]) {
  constexpr int kBatch = 4;
  const ConstFactor& b = job.lora.b;
  for (int member = 0; member < kGroupSlots && group.slots[member] >= 0; ++member) {
    const float* low = job.low + group.slots[member] * b.cols;
    for (int place = static_cast<int>(threadIdx.x / 4); place < kOutputs;
         place += kStreamThreads / 4) {
      const int64_t output = greater<int64_t>(tile.output(place), 0);
      float sum = 0;
      for (int64_t first = threadIdx.x % 4 * kBatch; first < b.cols; first += 4 * kBatch) {
        float lows[kBatch];
        float factors[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) lows[i] = first + i < b.cols ? low[first + i] : 0;
        load_floats(
            elements_of(b), factors, [&](int i) { return first + i < b.cols; },
            [&](int i) { return place_in(b, group.expert, output, first + i); });
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sum += factors[i] * lows[i];
      }
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      if (threadIdx.x % 4 == 0) sums[member][place] += sum;
    }
  }
  __syncthreads();
}

}  // namespace tokenyard::detail::cuda
