// This is the grouped GEMM for every GPU from Ampere on, every dtype and every stride.
//
// A block takes one tile after another. All its threads copy both operands, gathering as they go,
// into a ring of stages, and its warps multiply the oldest stage. Each accumulator goes through all
// of K in order.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/portable/dense_mainloop.cuh"
#include "cuda/gemm/portable/epilogue.cuh"
#include "cuda/gemm/portable/packed_mainloop.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
__global__ void __launch_bounds__(C::Shape::kThreads, C::Shape::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ GemmJob job, const __grid_constant__ TileOrder order,
                bool is_plain) {
  await_inputs();
  TileQueue queue(job.schedule, order);
  if (!queue.start()) return;
  Feed<C> feed(job, queue);
  std::conditional_t<C::kIsPacked, PackedMainloop<C>, DenseMainloop<C>> mainloop(job, feed);
  for (bool has_tile = true; has_tile;) {
    const WarpEpilogue<C> epilogue(job, feed.tile());
    typename C::Sums sums;
    mainloop.multiply(sums, epilogue.rows());
    const uint32_t claimed = queue.claim();
    epilogue.run(sums, is_plain);
    has_tile = queue.advance(claimed, C::shared().claim);
  }
  commit_copies();
  await_copies<0>();
}

template <class C>
void launch_form(const Cuda& device, const GemmJob& job) {
  using Shape = typename C::Shape;
  const TileOrder order(job, Shape::kColumns);
  const int64_t resident = int64_t{device_info().multiprocessors} * Shape::kBlocksPerSm;
  Block block(Shape::kThreads, sizeof(typename C::Shared));
  block.prefers_shared = Shape::kBlocksPerSm > 1;
  launch<gemm_kernel<C>>(device, lesser(order.most(job.schedule), resident), block, job, order,
                         has_plain_epilogue(job));
}

inline bool is_crossed(const GemmJob& job) {
  return job.epilogue ==
         (job.linear.transposed ? Epilogue::kActivate : Epilogue::kActivateBackward);
}

template <class T, class Shape, Operands kOperands, bool kIsCrossed>
void launch_with_weight(const Cuda& device, const GemmJob& job) {
  return job.linear.transposed
             ? launch_form<Config<T, Shape, kOperands, Form::kWeightColumns, kIsCrossed>>(device,
                                                                                          job)
             : launch_form<Config<T, Shape, kOperands, Form::kWeightRows, kIsCrossed>>(device, job);
}

template <class T, class Shape, Operands kOperands = Operands::kAligned>
void launch_gemm(const Cuda& device, GemmJob job) {
  if constexpr (!std::is_same_v<Shape, PackedShape> && !std::is_same_v<Shape, NarrowShape>) {
    if (is_crossed(job)) return launch_with_weight<T, Shape, kOperands, true>(device, job);
  }
  if (job.epilogue != Epilogue::kWeightGradient)
    return launch_with_weight<T, Shape, kOperands, false>(device, job);
  if constexpr (!std::is_same_v<Shape, PackedShape>) {
    if constexpr (!std::is_same_v<Shape, NarrowShape>) {
      if (job.transposes_out) {
        std::swap(job.rows, job.right);
        return launch_form<Config<T, Shape, kOperands, Form::kGathersRight>>(device, job);
      }
    }
    launch_form<Config<T, Shape, kOperands, Form::kGathersLeft>>(device, job);
  }
}

/// A packed weight is activated only forward, differentiated only in its adjoint, and not trained.
inline bool takes_packed(const GemmJob& job) {
  return job.linear.packed.is_regular && job.epilogue != Epilogue::kWeightGradient &&
         !is_crossed(job);
}

}  // namespace tokenyard::detail::cuda::portable

template <class T>
void tokenyard::detail::cuda::portable_gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  using namespace portable;
  if (job.linear.packed.is_present) {
    if constexpr (sizeof(T) == 2) {
      if (takes_packed(job) && kernel == Kernel::kPortableGemm)
        return launch_gemm<T, PackedShape>(device, job);
      if (takes_packed(job) && kernel == Kernel::kUnalignedGemm)
        return launch_gemm<T, PackedShape, Operands::kUnaligned>(device, job);
    }
    lacks_form(kernel);
  }
  if (kernel == Kernel::kUnalignedGemm)
    return launch_gemm<T, PlainShape, Operands::kUnaligned>(device, job);
  if constexpr (sizeof(T) == 2) {
    if (kernel == Kernel::kPortableGemm) return launch_gemm<T, HalfShape>(device, job);
    if (kernel == Kernel::kNarrowGemm) return launch_gemm<T, NarrowShape>(device, job);
  } else if constexpr (sizeof(T) == 4) {
    if (kernel == Kernel::kPortableGemm) {
      return job.linear.allows_tf32 ? launch_gemm<T, FloatShape, Operands::kTf32>(device, job)
                                    : launch_gemm<T, FloatShape>(device, job);
    }
  }
  lacks_form(kernel);
}
