// This adds a LoRA to a streamed product. It reads the factors in place, in any dtype and strides.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/words.cuh"
#include "cuda/gemm/stream/mainloops.cuh"

namespace tokenyard::detail::cuda {

/// This adds b times `job.low` to the accumulators, four lanes to each. A lane loads its part of b
/// for all of its outputs at once, and keeps it for all members. The whole block calls this.
template <int kOutputs>
__device__ void add_low_rank(const StreamJob& job, const SlotGroup& group, const GatedTile& tile,
                             float (&accumulators)[kGroupSlots][kOutputs]) {
  constexpr int kBatch = 4;
  constexpr int kAtOnce = kStreamThreads / 4;
  constexpr int kRounds = kOutputs / kAtOnce;
  static_assert(kOutputs % kAtOnce == 0);
  const ConstFactor& b = job.linear.lora.b;
  const auto place = [](int round) { return static_cast<int>(threadIdx.x / 4) + round * kAtOnce; };
  for (int64_t start = 0; start < b.cols && group.slots[0] >= 0; start += 4 * kBatch) {
    const int64_t first = start + threadIdx.x % 4 * kBatch;
    float factors[kRounds * kBatch];
    load_floats(
        elements_of(b), factors, [&](int i) { return first + i % kBatch < b.cols; },
        [&](int i) {
          return place_in(b, group.expert, tile.output_or(place(i / kBatch), 0),
                          first + i % kBatch);
        });
    for (int member = 0; member < kGroupSlots && group.slots[member] >= 0; ++member) {
      const float* low = job.low + group.slots[member] * b.cols;
      float lows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) lows[i] = first + i < b.cols ? low[first + i] : 0;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sum += factors[round * kBatch + i] * lows[i];
        sum = sum_of_lanes(sum, 4);
        if (threadIdx.x % 4 == 0) accumulators[member][place(round)] += sum;
      }
    }
  }
  __syncthreads();
}

}  // namespace tokenyard::detail::cuda
