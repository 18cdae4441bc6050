// This adds a LoRA to a streamed product. It reads the factors in place, in any dtype and strides.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/words.cuh"
#include "cuda/gemm/stream/mainloops.cuh"

namespace tokenyard::detail::cuda {

/// This adds b times `job.low` to the accumulators, four lanes to each. The whole block calls it.
template <int kOutputs>
__device__ void add_low_rank(const StreamJob& job, const SlotGroup& group, const GatedTile& tile,
                             float (&accumulators)[kGroupSlots][kOutputs]) {
  constexpr int kBatch = 4;
  const ConstFactor& b = job.linear.lora.b;
  for (int member = 0; member < kGroupSlots && group.slots[member] >= 0; ++member) {
    const float* low = job.low + group.slots[member] * b.cols;
    for (int place = static_cast<int>(threadIdx.x / 4); place < kOutputs;
         place += kStreamThreads / 4) {
      const int64_t output = tile.output_or(place, 0);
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
      sum = sum_of_lanes(sum, 4);
      if (threadIdx.x % 4 == 0) accumulators[member][place] += sum;
    }
  }
  __syncthreads();
}

}  // namespace tokenyard::detail::cuda
