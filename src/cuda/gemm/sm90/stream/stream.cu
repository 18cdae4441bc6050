// decode's matrix products on Hopper, for packed weights and many slots.
//
// The weights are wgmma's left operand, which it takes from registers, so a decoded weight is never
// stored, and one instruction multiplies it by up to 64 inputs. A block stays on its
// multiprocessor, and the copy engine runs ahead into its next piece. Each sum goes down the whole
// depth in one warp, whichever block takes its piece.
//
// The second product does not wait for all of the first, only for each team's own inputs. So its
// blocks set to work on the multiprocessors that the first one leaves.
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/sm90/maps.cuh"
#include "cuda/gemm/sm90/stream/decoder.cuh"
#include "cuda/gemm/sm90/stream/loaders.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::sm90 {
namespace stream {
namespace {

/// Together they are all that a block of this size has.
constexpr int kLoadingRegisters = 64;
constexpr int kDecodingRegisters = 104;

template <class T, class Format>
__global__ void __launch_bounds__(kBlockThreads, 1)
    wide_team_kernel(const __grid_constant__ CUtensorMap codes,
                     const __grid_constant__ Launch launch) {
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarp));
  if (const Stage<Format> stage(threadIdx.x); threadIdx.x < stage.kCount) {
    // They count lanes, as racecheck does not see that one lane can arrive for its whole warp.
    stage.has_ticket().init(kWarp);
    stage.full().init(2 * kWarp);
    stage.empty().init(kDecodingWarps * kWarp);
  }
  if (warp == 0) fence_for_async();
  if (threadIdx.x == kWarp) prefetch_map(codes);
  __syncthreads();
  // The second product is launched only once the first has waited, so its teams are ready.
  if (launch.job.is_first) await_inputs();
  if (warp < kDecodingWarps) {
    set_registers<kDecodingRegisters, true>();
    Decoder<T, Format>(launch).run();
  } else {
    set_registers<kLoadingRegisters, false>();
    if (warp < kDecodingWarps + kGatheringWarps) {
      gather_inputs<Format>(launch.job, warp - kDecodingWarps);
    } else {
      Leader<Format>(codes, launch).run();
    }
  }
}

template <class T, class Format>
void launch_wide_teams(const Cuda& device, const StreamJob& job) {
  const Packed& packed = job.linear.packed;
  const int64_t tiles = job.count_tiles(kOutputs);
  const int64_t pieces = job.most_groups() / kWideTeamGroups * tiles;
  const Launch arguments{job, static_cast<uint32_t>(tiles), static_cast<uint32_t>(pieces),
                         static_cast<int32_t>(ceil_div(packed.cols, kStageDepth))};
  const CUtensorMap codes = map_of(packed.codes, kOutputs / 2, job.num_experts,
                                   packed.expert_stride, Stage<Format>::kRowCodeBytes);
  launch<wide_team_kernel<T, Format>>(
      device, lesser<int64_t>(pieces, device_info().multiprocessors),
      {kBlockThreads, Stage<Format>::kSharedBytes}, codes, arguments);
}

}  // namespace
}  // namespace stream

void stream_wide_teams(const Cuda& device, StreamJob job) {
  if (job.is_first) {
    const int64_t vectors = job.in.rows * job.wide.reordered.stride / 8;
    launch<stream::prepare_kernel>(device, 1 + ceil_div(vectors, kGroupingThreads),
                                   kGroupingThreads, job);
    job.in = job.wide.reordered;
  }
  visit_float(job.in.dtype, [&](auto type) {
    if constexpr (sizeof(type) == 2) {
      visit_format(job.linear.packed.format, [&](auto format) {
        stream::launch_wide_teams<decltype(type), decltype(format)>(device, job);
      });
    }
  });
}

}  // namespace tokenyard::detail::cuda::sm90
