#pragma once

#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/sum_rows.cuh"
#include "cuda/tiling.cuh"

namespace tokenyard::detail::cuda {

/// Sums each token's rows. A thread owns a vector or two of one token. `Lists` says which rows
/// those are: it has terms(job, token) for sum_rows, leaves_out(terms), and two kinds of hint. Only
/// the first wave of blocks, which waits for the previous kernel, has time for the second.
template <class T, bool kAligned, class Shape, class Lists>
__global__ void __launch_bounds__(kRowThreads,
                                  lesser(Shape::kBlocksPerSm, most_resident(kRowThreads)))
    reduce_kernel(ReduceJob job, Lists lists, Tiling tiling) {
  const uint32_t token = tiling.item(blockIdx.x);
  const auto columns =
      Columns<T, kAligned>::of(job.out, token, int64_t{tiling.chunk(blockIdx.x)} * Shape::kVectors,
                               tiling.lane(), tiling.lanes());
  const bool active = token < job.out.rows && columns.any();
  if (active && tiling.lane() == 0) lists.prefetch(job, static_cast<int32_t>(token));
  if (kAligned && active && blockIdx.x < kMultiprocessors * Shape::kBlocksPerSm &&
      Shape::kBlocksPerSm > 1)
    lists.template prefetch_rows<Shape, T>(job, static_cast<int32_t>(token), columns);
  await_inputs();
  if (!active) return;
  const auto terms = lists.terms(job, static_cast<int32_t>(token));
  if (!lists.leaves_out(terms)) sum_rows<Shape>(job, columns, static_cast<int32_t>(token), terms);
}

template <class AlignedShape, class Lists>
void launch_reduce(const Cuda& device, const ReduceJob& job, const Lists& lists) {
  visit_float(job.out.dtype, [&](auto type) {
    visit_alignment({job.rows, job.out}, [&](auto aligned) {
      constexpr bool kAligned = decltype(aligned)::value;
      using Shape = std::conditional_t<kAligned, AlignedShape, ReduceUnaligned>;
      const Tiling tiling = Tiling::of(ceil_div(vectors_to_write(job.out), Shape::kVectors));
      launch<reduce_kernel<decltype(type), kAligned, Shape, Lists>>(
          device, tiling.blocks(job.out.rows), kRowThreads, job, lists, tiling);
    });
  });
}

}  // namespace tokenyard::detail::cuda
