// The order in which the stream kernel wants each stretch of 128 inputs.
//
// A decoding lane holds a whole run of codes, in pairs that are four apart, where wgmma expects two
// neighbours of every eight depths. So the p-th vector of a stretch holds the p-th pair of each of
// the four runs. The sum is the same, and the codes can stay as they are stored.
#pragma once

#include <cstdint>

#include "cuda/gemm/stream/groups.cuh"

namespace tokenyard::detail::cuda::sm90::stream {

__device__ __forceinline__ int reordered_place(int input) {
  const int pair = input % kRun / 8 * 4 + input % 4;
  return 8 * pair + input / kRun * 2 + input / 4 % 2;
}

/// The inverse.
__device__ __forceinline__ int input_at(int pair, int element) {
  return element / 2 * kRun + pair / 4 * 8 + element % 2 * 4 + pair % 4;
}

/// Block 0 lists the teams. In the others, a thread fills one vector of `job.wide.reordered`.
static __global__ void __launch_bounds__(kGroupingThreads) prepare_kernel(StreamJob job) {
  if (blockIdx.x == 0) {
    list_in_block(job);
    for (int32_t i = static_cast<int32_t>(threadIdx.x); i < job.most_groups() / kWideTeamGroups;
         i += kGroupingThreads)
      job.wide.finished[i] = 0;
    if (threadIdx.x < 2) job.wide.claimed[threadIdx.x] = 0;
    return;
  }
  const int64_t index = int64_t{blockIdx.x - 1} * kGroupingThreads + threadIdx.x;
  const int64_t vectors = job.wide.reordered.stride / 8;
  const int64_t row = index / vectors;
  const int64_t vector = index % vectors;
  await_inputs();
  if (row >= job.in.rows) return;
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int64_t col = vector / 16 * kReorderedInputs + input_at(static_cast<int>(vector % 16), i);
    if (col < job.in.cols)
      words[i / 2] |= uint32_t{row_of<uint16_t>(job.in, row)[col]} << i % 2 * 16;
  }
  static_cast<uint4*>(job.wide.reordered.data)[index] = {words[0], words[1], words[2], words[3]};
}

}  // namespace tokenyard::detail::cuda::sm90::stream
