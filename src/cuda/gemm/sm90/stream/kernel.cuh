// This is the wide-team kernel, which streams packed weights on Hopper for some slots an expert.
//
// As in the packed GEMM, the weights are wgmma's left operand. With so few tokens, dequantising is
// the limit, so twice as many warps do it. Each accumulator goes through all of K in one warp,
// whichever block takes its piece.
//
// The second product does not wait for all of the first, only for each team's own inputs. So its
// blocks set to work on the multiprocessors that the first one leaves.
#pragma once

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/sm90/maps.cuh"
#include "cuda/gemm/sm90/stream/consumer.cuh"
#include "cuda/gemm/sm90/stream/producers.cuh"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::sm90::stream {

/// Block 0 lists the teams. In the others, a thread fills one vector of `job.wide.reordered`.
template <int kCodesPerByte>
__global__ void __launch_bounds__(kGroupingThreads) prepare_kernel(StreamJob job) {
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
    const int64_t col = TeamOrder{kCodesPerByte}.column(static_cast<int32_t>(vector * 8 + i));
    if (col < job.in.cols)
      words[i / 2] |= uint32_t{row_of<uint16_t>(job.in, row)[col]} << i % 2 * 16;
  }
  static_cast<uint4*>(job.wide.reordered.data)[index] = {words[0], words[1], words[2], words[3]};
}

/// Together they are all that a block of this size has.
constexpr int kProducerRegisters = 64;
constexpr int kConsumerRegisters = 104;

template <class T, class Format>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wide_team_kernel(const __grid_constant__ CUtensorMap codes,
                     const __grid_constant__ Launch launch) {
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarp));
  if (const Stage<Format> stage(threadIdx.x); threadIdx.x < stage.kCount) {
    // They count lanes, as racecheck does not see that one lane can arrive for its whole warp.
    stage.has_ticket().init(kWarp);
    stage.full().init(2 * kWarp);
    stage.empty().init(kTeamWarps * kWarp);
  }
  if (warp == 0) fence_async_proxy();
  if (threadIdx.x == kWarp) prefetch_map(codes);
  __syncthreads();
  // The second product is launched only once the first has waited, so its teams are ready.
  if (launch.job.is_first) await_inputs();
  if (warp < kTeamWarps) {
    set_registers<kConsumerRegisters, true>();
    Consumer<T, Format>(launch).run();
  } else {
    set_registers<kProducerRegisters, false>();
    if (warp < kTeamWarps + kGatheringWarps) {
      gather_inputs<Format>(launch.job, warp - kTeamWarps);
    } else {
      Leader<Format>(codes, launch).run();
    }
  }
}

template <class T, class Format>
void launch_wide_teams(const Cuda& device, StreamJob job) {
  if (job.is_first) {
    const int64_t vectors = job.in.rows * job.wide.reordered.stride / 8;
    launch<prepare_kernel<Format::kPerByte>>(device, 1 + ceil_div(vectors, kGroupingThreads),
                                             kGroupingThreads, job);
    job.in = job.wide.reordered;
  }
  const Packed& packed = job.linear.packed;
  const int64_t tiles = job.count_tiles(kOutputs);
  const int64_t pieces = job.most_groups() / kWideTeamGroups * tiles;
  const Launch arguments{job, static_cast<uint32_t>(tiles), static_cast<uint32_t>(pieces),
                         static_cast<int32_t>(ceil_div(packed.cols, kStageK))};
  const BoxShape box{kOutputs / 2, Stage<Format>::kRowCodeBytes, 1, false};
  const CUtensorMap codes =
      map_of(packed.codes, box, packed.entries.count(job.num_experts), packed.expert_stride);
  launch<wide_team_kernel<T, Format>>(
      device, lesser<int64_t>(pieces, device_info().multiprocessors),
      {kBlockThreads, Stage<Format>::kSharedBytes}, codes, arguments);
}

}  // namespace tokenyard::detail::cuda::sm90::stream

template <class T, class Format>
void tokenyard::detail::cuda::wide_team_stream(const Cuda& device, const StreamJob& job,
                                               Kernel kernel) {
  if (job.team != kWideTeamGroups || job.has_lora()) lacks_form(kernel);
  sm90::stream::launch_wide_teams<T, Format>(device, job);
}
