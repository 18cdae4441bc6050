// This is the grouped GEMM for packed weights on Hopper.
//
// The weights are wgmma's left operand, which it takes from registers, so a dequantised weight is
// never stored, and the result comes out transposed. A tile is 256 outputs by up to 128 tokens. A
// block stays on its multiprocessor and takes tiles in a fixed order. Each accumulator goes through
// all of K in one warpgroup, so a token's bits do not depend on its batch.
#pragma once

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/sm90/packed/consumer.cuh"
#include "cuda/gemm/sm90/packed/producer.cuh"
#include "cuda/gemm/sm90/packed/scale_producer.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

constexpr int kBlockThreads = 4 * kWarpgroupThreads;
/// Together, the four warpgroups have all of a multiprocessor's registers.
constexpr int kProducerRegisters = 32;
template <class C>
constexpr int kScaleRegisters = C::kIsFp8 ? 32 : 48;
template <class C>
constexpr int kConsumerRegisters = (512 - kProducerRegisters - kScaleRegisters<C>) / 2;
/// Each thread of both producers arrives for its own writes, and each copying warp for TMA's.
constexpr int kArrivals = 2 * kWarpgroupThreads + kProducerWarps;

template <class C>
__global__ void __launch_bounds__(kBlockThreads, 1)
    gemm_kernel(const __grid_constant__ Maps maps, const __grid_constant__ Launch launch) {
  const int warp = uniform(static_cast<int>(threadIdx.x / kWarp));
  C::State::init(kArrivals);
  if (warp == 0) fence_async_proxy();
  if (threadIdx.x == kWarp) prefetch_map(maps.codes);
  __syncthreads();
  // Forward, the kernel before this one made its rows, and had waited for the schedule. So the
  // producers may start on their first tile, and wait only before they load any rows.
  if (C::kIsAdjoint || warp >= 2 * kProducerWarps) await_inputs();
  if (warp < kProducerWarps) {
    set_registers<kProducerRegisters, false>();
    Producer<C>(maps, launch, warp).run();
  } else if (warp < 2 * kProducerWarps) {
    set_registers<kScaleRegisters<C>, false>();
    produce_scales<C, std::conditional_t<C::kIsFp8, Fp8Scales, WeightScales<C>>>(launch, warp);
  } else {
    set_registers<kConsumerRegisters<C>, true>();
    Consumer<C>(launch, warp & (kConsumerWarps - 1)).run();
  }
}

template <class C>
void launch_gemm(const Cuda& device, const GemmJob& job) {
  static_assert(sizeof(typename C::Shared) <= 227 << 10);
  Block block(kBlockThreads, sizeof(typename C::Shared));
  block.prefers_shared = true;
  const Packed& packed = job.linear.packed;
  const int64_t last_scale =
      (packed.blocks_down - 1) * packed.scales.stride + packed.scales.cols - 1;
  const Launch arguments{job, TileOrder(job, kTileOutputs), QuadOutputs(job),
                         static_cast<uint32_t>(last_scale)};
  const int64_t blocks =
      lesser<int64_t>(arguments.order.most(job.schedule), device_info().multiprocessors);
  launch<gemm_kernel<C>>(device, blocks, block, maps_of<C>(job), arguments);
}

}  // namespace tokenyard::detail::cuda::sm90::packed

template <class T, class Format>
void tokenyard::detail::cuda::sm90_packed_gemm(const Cuda& device, const GemmJob& job,
                                               Kernel kernel) {
  using namespace sm90::packed;
  const bool is_adjoint = job.linear.transposed;
  const Epilogue other = is_adjoint ? Epilogue::kActivateBackward : Epilogue::kActivate;
  if ((job.epilogue != Epilogue::kLinear && job.epilogue != other) || job.size_k() == 0 ||
      (is_adjoint && job.is_weighted) || job.rows_order != order_for(job.linear, kernel))
    lacks_form(kernel);
  is_adjoint ? launch_gemm<Config<T, Format, true>>(device, job)
             : launch_gemm<Config<T, Format, false>>(device, job);
}
