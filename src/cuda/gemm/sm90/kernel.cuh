// The grouped GEMM for 16-bit values on Hopper.
//
// A block stays on its multiprocessor and takes one tile after another, of 128 x 256 sums. One
// warpgroup loads, and runs ahead into the next tile while the other two finish this one. Each sum
// goes down the whole depth in order, in one warpgroup.
#pragma once

#include <cstdint>

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/sm90/loader.cuh"
#include "cuda/gemm/sm90/maps.cuh"
#include "cuda/gemm/sm90/multiplier.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::sm90 {

/// Together they are all that a block of this size has. A gather along the depth needs more, and
/// its epilogue fewer.
template <Epilogue kEpilogue>
constexpr int kLoaderRegisters = kEpilogue == Epilogue::kWeightGradient ? 72 : 56;
template <Epilogue kEpilogue>
constexpr int kMultiplierRegisters = (504 - kLoaderRegisters<kEpilogue>) / 2;

template <class T, Epilogue kEpilogue, bool kAcrossB, bool kIsPacked = false>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Launch launch) {
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarp));
  using OwnLoader = Loader<T, kEpilogue, kAcrossB, kIsPacked>;
  if (kIsPacked && threadIdx.x < kLoadingWarps * kMostCodeSlots) {
    for (const uint64_t& barrier : shared().code_barriers[threadIdx.x])
      Barrier{shared_address(&barrier)}.init(1);
  }
  if (const Turn<kIsPacked> turn{threadIdx.x}; threadIdx.x < turn.kRing) {
    turn.full().init(OwnLoader::kArrivals);
    turn.empty().init(kMultiplyingWarps * kCluster);
    turn.empty_here().init(kMultiplyingWarps * kWarp);
  }
  if (threadIdx.x < Claims::kSlots) Claims::barrier(threadIdx.x).init(1);
  if (warp == 0) fence_for_async();
  if (threadIdx.x == kWarp) prefetch_map(maps.b);
  __syncthreads();
  sync_cluster();
  await_inputs();
  if (warp < kGroupThreads / kWarp) {
    set_registers<kLoaderRegisters<kEpilogue>, false>();
    OwnLoader(maps, launch, warp).run();
    sync_cluster();
  } else {
    set_registers<kMultiplierRegisters<kEpilogue>, true>();
    Multiplier<T, kEpilogue, kAcrossB, kIsPacked>(maps, launch, warp - kGroupThreads / kWarp).run();
    sync_cluster();
  }
}

template <class T>
void launch_gemm(const Cuda& device, const GemmJob& job) {
  Block block(kThreads, sizeof(Shared));
  block.prefers_shared = true;
  block.cluster = kCluster;
  const Launch arguments{job, TileOrder(job, kTileSums, true)};
  const int64_t blocks =
      kCluster * lesser<int64_t>(ceil_div(arguments.order.most(job.schedule), kCluster),
                                 device_info().multiprocessors / kCluster);
  const auto run = [&]<Epilogue kEpilogue>() {
    const Maps maps = maps_of(job);
    if (job.linear.packed.is_present) {
      // Only an adjoint is transposed, so these are all the forms that a packed weight meets.
      if constexpr (kEpilogue == Epilogue::kLinear || kEpilogue == Epilogue::kActivateBackward) {
        if (job.linear.transposed)
          launch<gemm_kernel<T, kEpilogue, true, true>>(device, blocks, block, maps, arguments);
      }
      if constexpr (kEpilogue == Epilogue::kLinear || kEpilogue == Epilogue::kActivate) {
        if (!job.linear.transposed)
          launch<gemm_kernel<T, kEpilogue, false, true>>(device, blocks, block, maps, arguments);
      }
    } else if (kEpilogue == Epilogue::kWeightGradient || job.linear.transposed) {
      launch<gemm_kernel<T, kEpilogue, true>>(device, blocks, block, maps, arguments);
    } else if constexpr (kEpilogue != Epilogue::kWeightGradient) {
      launch<gemm_kernel<T, kEpilogue, false>>(device, blocks, block, maps, arguments);
    }
  };
  switch (job.epilogue) {
    case Epilogue::kLinear:
      return run.template operator()<Epilogue::kLinear>();
    case Epilogue::kActivate:
      return run.template operator()<Epilogue::kActivate>();
    case Epilogue::kActivateBackward:
      return run.template operator()<Epilogue::kActivateBackward>();
    case Epilogue::kWeightGradient:
      return run.template operator()<Epilogue::kWeightGradient>();
  }
}

}  // namespace tokenyard::detail::cuda::sm90

template <class T>
void tokenyard::detail::cuda::sm90_gemm(const Cuda& device, const GemmJob& job, Kernel) {
  sm90::launch_gemm<T>(device, job);
}
