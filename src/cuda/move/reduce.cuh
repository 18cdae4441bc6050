#pragma once

#include <cstdint>

#include "cuda/move/sum_rows.cuh"
#include "cuda/move/thread_partition.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {

/// This sums each token's rows. A thread owns a vector or two of one token. `Lists` says which rows
/// those are: it has terms(job, token) for sum_rows, leaves_out(terms), and two kinds of hint. Only
/// the first wave of blocks, which waits for the previous kernel, has time for the second.
template <class T, bool kAligned, class Shape, class Lists>
__global__ void __launch_bounds__(kRowThreads,
                                  lesser(Shape::kBlocksPerSm, most_resident(kRowThreads)))
    reduce_kernel(ReduceJob job, Lists lists, ThreadPartition partition, uint32_t first_wave) {
  const uint32_t token = partition.item(blockIdx.x);
  const auto columns = Columns<T, kAligned>::of(
      job.out, token, int64_t{partition.chunk(blockIdx.x)} * Shape::kVectors, partition.lane(),
      partition.lanes());
  const bool active = token < job.out.rows && columns.any();
  if (active && partition.lane() == 0) lists.prefetch(job, static_cast<int32_t>(token));
  if (kAligned && active && blockIdx.x < first_wave && Shape::kBlocksPerSm > 1)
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
      const ThreadPartition partition =
          ThreadPartition::of(ceil_div(vectors_to_write(job.out), Shape::kVectors));
      launch<reduce_kernel<decltype(type), kAligned, Shape, Lists>>(
          device, partition.blocks(job.out.rows), kRowThreads, job, lists, partition,
          static_cast<uint32_t>(device_info().multiprocessors * Shape::kBlocksPerSm));
    });
  });
}

}  // namespace tokenyard::detail::cuda
