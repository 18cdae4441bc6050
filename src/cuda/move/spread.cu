// The spread kernels write each token to its rows, and can take its dot product with each.
#include "core/backend.h"
#include "cuda/move/index_set.cuh"
#include "cuda/move/padding.cuh"
#include "cuda/move/spread_item.cuh"
#include "cuda/move/thread_partition.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// A work item is kSpreadChoices adjacent choices of one token.
struct SpreadGrid {
  ThreadPartition partition;
  uint32_t items_per_token;
  uint32_t padding_blocks;  // These come first, and only write zeros.
  uint32_t lead;            // x is prefetched so many tokens ahead.
  uint32_t slice_blocks;    // Unless it is 0, each chunk of columns has so many blocks in a row.
};

/// This adds `values` over each item's lanes, in a fixed order, and leaves the totals in lane 0.
template <class S>
__device__ void sum_over_lanes(S (&values)[kSpreadChoices], const ThreadPartition& partition) {
  __shared__ S partial[kRowWarps][kSpreadChoices];
  const int warp = static_cast<int>(threadIdx.x / kWarp);
#pragma unroll
  for (int b = 0; b < kSpreadChoices; ++b) {
#pragma unroll
    for (int mask = kWarp / 2; mask > 0; mask /= 2) {
      if (mask < partition.lanes()) values[b] += shuffle_xor(values[b], mask);
    }
    if (threadIdx.x % kWarp == 0) partial[warp][b] = values[b];
  }
  __syncthreads();
  if (partition.lane() != 0) return;
  for (int other = 1; other < partition.lanes() / kWarp; ++other) {
#pragma unroll
    for (int b = 0; b < kSpreadChoices; ++b) values[b] += partial[warp + other][b];
  }
}

/// With dots, an item stays within one block, so no sum needs atomics. Items of the same token are
/// neighbours in the grid, and all but the first find x in L2.
template <class T, bool kAligned, bool kDots>
__global__ void __launch_bounds__(kRowThreads, kAligned || kDots ? kSpreadBlocksPerSm : 1)
    spread_kernel(SpreadJob job, SpreadGrid grid) {
  if (blockIdx.x < grid.padding_blocks)
    return zero_padding<T, kAligned>(job.out, job, grid.padding_blocks, [](int64_t) {});
  const ThreadPartition partition = grid.partition;
  const uint32_t block = blockIdx.x - grid.padding_blocks;
  const bool slices = !kDots && grid.slice_blocks != 0;
  const uint32_t index =
      slices ? partition.subgroup(block % grid.slice_blocks) : partition.item(block);
  const uint32_t chunk = slices ? block / grid.slice_blocks : partition.chunk(block);
  const uint32_t token = index / grid.items_per_token;
  const auto choice = static_cast<int32_t>(index % grid.items_per_token * kSpreadChoices);
  const bool active = token < static_cast<uint32_t>(job.row_map.num_tokens);
  const int64_t first_strip = int64_t{chunk} * kSpreadVectors;

  if (!kDots && choice == 0 && !job.gathers()) {
    const int64_t ahead = int64_t{token} + grid.lead;
#pragma unroll
    for (int v = 0; v < kSpreadVectors; ++v) {
      const Columns<T, true> columns(first_strip + v, partition.lane(), partition.lanes(),
                                     job.x.cols);
      if (ahead < job.x.rows && columns.any()) {
        prefetch_to_l2(row_of<T>(job.x, ahead) + columns.index(0));
      }
    }
  }
  await_inputs();

  const int32_t source = active ? job.source(static_cast<int32_t>(token)) : -1;
  SpreadItem<T, kAligned, kDots> item(job, source, static_cast<int32_t>(token), [&](int b) {
    return b < job.row_map.k - choice ? choice + b : -1;
  });
  for (int64_t strip = first_strip; item.reaches(job, strip, partition.lanes());
       strip += int64_t{partition.chunks} * kSpreadVectors) {
    item.move(job, strip, partition.lane(), partition.lanes());
  }

  if constexpr (kDots) {
    sum_over_lanes(item.dots, partition);
    if (!active || partition.lane() != 0) return;
#pragma unroll
    for (int b = 0; b < kSpreadChoices; ++b) {
      if (b < job.row_map.k - choice) set_float(job.dots, token, choice + b, item.dots[b]);
    }
  }
}

/// This is for a sparse plan. A block takes a token, finds its choices, and then moves them a pair
/// at a time.
template <class T, bool kAligned, bool kDots>
__global__ void __launch_bounds__(kRowThreads, kAligned ? kSpreadBlocksPerSm - 1 : 1)
    sparse_spread_kernel(SpreadJob job, uint32_t padding_blocks) {
  __shared__ IndexSet set;
  if (blockIdx.x < padding_blocks)
    return zero_padding<T, kAligned>(job.out, job, padding_blocks, [](int64_t) {});
  const auto token = static_cast<int32_t>(blockIdx.x - padding_blocks);
  const ThreadPartition partition{__ffs(kRowThreads) - 1, 1};
  for (Columns<T, true> hinted(0, partition.lane(), kRowThreads, job.x.cols); hinted.any();
       hinted = hinted.later(1)) {
    prefetch_to_l2(row_of<T>(job.x, token) + hinted.index(0));
  }
  prepare_choices(job.row_map, token, set);
  await_inputs();
  find_choices(job.row_map, token, set, [&](int choice) {
    if (kDots) set_float(job.dots, token, choice, 0.F);
  });
  for (SetWalker walker(set); !walker.done();) {
    int32_t choices[kSpreadChoices];
#pragma unroll
    for (int32_t& choice : choices) choice = walker.next();
    SpreadItem<T, kAligned, kDots> item(job, token, token, [&](int b) { return choices[b]; });
    for (int64_t strip = 0; item.reaches(job, strip, kRowThreads); strip += kSpreadVectors)
      item.move(job, strip, partition.lane(), kRowThreads);
    if constexpr (kDots) {
      sum_over_lanes(item.dots, partition);
#pragma unroll
      for (int b = 0; b < kSpreadChoices; ++b) {
        if (partition.lane() == 0 && choices[b] >= 0)
          set_float(job.dots, token, choices[b], item.dots[b]);
      }
      __syncthreads();
    }
  }
}

template <class T, bool kDots>
void launch_spread(const Cuda& device, const SpreadJob& job) {
  const int64_t vectors = greater(vectors_per_row(job.x), vectors_to_write(job.out));
  const int64_t items_per_token = ceil_div(job.row_map.k, kSpreadChoices);
  const int64_t items = job.row_map.num_tokens * items_per_token;
  const int64_t padding_blocks = count_padding_blocks(vectors > 0 ? job.out.rows : 0);

  ThreadPartition partition = ThreadPartition::of(ceil_div(vectors, kSpreadVectors),
                                                  kDots ? kIdlePercentWithDots : kIdlePercent);
  // A gather reads each token many times, far apart. So it goes through a large x in slices of
  // columns that stay in L2, unless their edges would cut the output's sectors.
  const bool slices = !kDots && job.gathers() && job.out.rows > job.x.rows &&
                      is_vectorised(job.x) && has_rows_of(kSectorBytes, job.out);
  while (slices && 1 << partition.lane_bits > kLeastLanes &&
         (job.x.rows * kSpreadVectors * kVectorBytes << partition.lane_bits) > kGatherSliceBytes) {
    --partition.lane_bits;
    partition.chunks = static_cast<uint32_t>(
        lesser<int64_t>(ceil_div(vectors, kSpreadVectors << partition.lane_bits), INT32_MAX));
  }
  if (kDots || padding_blocks + items * partition.chunks > INT32_MAX) partition.chunks = 1;
  const int64_t slice_blocks = slices ? ceil_div(items, kRowThreads >> partition.lane_bits) : 0;
  const int64_t blocks = slices ? slice_blocks * partition.chunks : partition.blocks(items);
  const SpreadGrid grid{
      partition, static_cast<uint32_t>(items_per_token), static_cast<uint32_t>(padding_blocks),
      static_cast<uint32_t>(kSpreadLeadBytes / kVectorBytes / std::max<int64_t>(vectors, 1)),
      static_cast<uint32_t>(slice_blocks)};
  visit_alignment({job.x, job.out, job.dot_with}, [&](auto aligned) {
    if (is_sparse(job.row_map)) {
      return launch<sparse_spread_kernel<T, decltype(aligned)::value, kDots>>(
          device, padding_blocks + job.row_map.num_tokens, kRowThreads, job, grid.padding_blocks);
    }
    launch<spread_kernel<T, decltype(aligned)::value, kDots>>(device, padding_blocks + blocks,
                                                              kRowThreads, job, grid);
  });
}

}  // namespace
}  // namespace cuda

void backend::spread(const Cuda& device, const SpreadJob& job) {
  if (job.x.dtype == DType::kByte) return cuda::launch_spread<uint8_t, false>(device, job);
  visit_float(job.x.dtype, [&](auto type) {
    if (job.dots.data != nullptr) {
      cuda::launch_spread<decltype(type), true>(device, job);
    } else {
      cuda::launch_spread<decltype(type), false>(device, job);
    }
  });
}

}  // namespace tokenyard::detail
