// This is the grouped GEMM for 16-bit weights on Hopper.
//
// A block stays on its multiprocessor and takes one tile of 128 x 256 after another. The producer
// runs ahead into the next tile while the two consumers finish this one. Each accumulator goes
// through all of K in order, in one warpgroup.
#pragma once

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/sm90/dense/consumer.cuh"
#include "cuda/gemm/sm90/dense/producer.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

constexpr int kThreads = 3 * kWarpgroupThreads;
/// Together they are all that a block of this size has. A gather along K needs more, and its
/// epilogue fewer.
template <Epilogue kEpilogue>
constexpr int kProducerRegisters = kEpilogue == Epilogue::kWeightGradient ? 72 : 56;
template <Epilogue kEpilogue>
constexpr int kConsumerRegisters = (504 - kProducerRegisters<kEpilogue>) / 2;

template <class T, Epilogue kEpilogue, bool kMnMajorB, bool kIsFp8>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Launch launch) {
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarp));
  using OwnProducer = Producer<T, kEpilogue, kMnMajorB, kIsFp8>;
  State::init(OwnProducer::kArrivals);
  if (threadIdx.x < Claims::kEntries) Claims::barrier(threadIdx.x).init(1);
  if (warp == 0) fence_async_proxy();
  if (threadIdx.x == kWarp) prefetch_map(maps.b);
  __syncthreads();
  sync_cluster();
  await_inputs();
  if (warp < kWarpgroupThreads / kWarp) {
    set_registers<kProducerRegisters<kEpilogue>, false>();
    OwnProducer(maps, launch, warp).run();
    sync_cluster();
  } else {
    set_registers<kConsumerRegisters<kEpilogue>, true>();
    Consumer<T, kEpilogue, kMnMajorB, kIsFp8>(maps, launch, warp - kWarpgroupThreads / kWarp).run();
    sync_cluster();
  }
}

template <class T, Epilogue kEpilogue, bool kMnMajorB, bool kIsFp8 = false>
void launch_gemm(const Cuda& device, const GemmJob& job) {
  static_assert(sizeof(Shared) <= 227 << 10);
  Block block(kThreads, sizeof(Shared));
  block.prefers_shared = true;
  block.cluster = kCluster;
  const Launch arguments{job, TileOrder(job, kTileN, true)};
  const int64_t blocks =
      kCluster * lesser<int64_t>(ceil_div(arguments.order.most(job.schedule), kCluster),
                                 device_info().multiprocessors / kCluster);
  launch<gemm_kernel<T, kEpilogue, kMnMajorB, kIsFp8>>(device, blocks, block, maps_of(job),
                                                       arguments);
}

}  // namespace tokenyard::detail::cuda::sm90::dense

template <class T>
void tokenyard::detail::cuda::sm90_gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  using sm90::dense::launch_gemm;
  if (job.linear.packed.is_present || job.gathers != (job.epilogue != Epilogue::kLinear))
    lacks_form(kernel);
  const auto run = [&]<Epilogue kEpilogue>() {
    job.linear.transposed ? launch_gemm<T, kEpilogue, true>(device, job)
                          : launch_gemm<T, kEpilogue, false>(device, job);
  };
  switch (job.epilogue) {
    case Epilogue::kLinear:
      return run.template operator()<Epilogue::kLinear>();
    case Epilogue::kActivate:
      return run.template operator()<Epilogue::kActivate>();
    case Epilogue::kActivateBackward:
      return run.template operator()<Epilogue::kActivateBackward>();
    case Epilogue::kWeightGradient:
      return launch_gemm<T, Epilogue::kWeightGradient, true>(device, job);
  }
}
