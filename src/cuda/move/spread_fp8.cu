// In dispatch_fp8, a thread turns 16 adjacent columns of a token into one vector of codes, and
// writes it to all of the token's rows. Neighbouring lanes agree on their block's scale.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/formats/e4m3_rows.cuh"
#include "cuda/move/padding.cuh"
#include "cuda/move/thread_partition.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

struct Fp8Grid {
  ThreadPartition partition;  // It has at least a warp for each token.
  uint32_t padding_blocks;
  uint32_t lead;  // x is prefetched so many tokens ahead.
};

/// This trades a warp's codes so that each lane's lie 32 apart, and stores of single bytes
/// coalesce.
__device__ uint4 interleaved(uint4 codes) {
  uint4* mine = shared_memory<uint4>() + threadIdx.x / kWarp * kWarp;
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  mine[lane] = codes;
  __syncwarp();
  uint8_t bytes[kCodes];
#pragma unroll
  for (int i = 0; i < kCodes; ++i)
    bytes[i] = reinterpret_cast<const uint8_t*>(mine)[lane + i * kWarp];
  memcpy(&codes, bytes, kCodes);
  return codes;
}

/// This writes a lane's share of the `count` codes from `to` on, which its warp holds.
template <bool kAligned>
__device__ void store_codes(uint8_t* to, int count, int lane, uint4 codes) {
  if constexpr (kAligned) {
    if (lane * kCodes < count) store_non_temporal(reinterpret_cast<uint4*>(to) + lane, codes);
  } else {
    uint8_t bytes[kCodes];
    memcpy(bytes, &codes, kCodes);
#pragma unroll
    for (int i = 0; i < kCodes; ++i) {
      if (lane + i * kWarp < count) (to + lane)[i * kWarp] = bytes[i];
    }
  }
}

/// Scales are written one at a time, far apart. L2 would stall on each for the rest of its sector,
/// and write that back several times, so the first blocks fetch them all and ask L2 to keep them.
__device__ void hold_scales(const Matrix& scales, uint32_t num_blocks) {
  constexpr int kSector = kSectorBytes / sizeof(float);
  const int64_t dense = scales.stride == scales.cols ? scales.rows * scales.cols : 0;
  const int64_t count = lesser<int64_t>(dense, kFp8HeldBytes / sizeof(float));
  for (int64_t i = grid_index() * kSector; i < count;
       i += int64_t{num_blocks} * kRowThreads * kSector)
    hold_in_l2(row_of<float>(scales, 0) + i);
}

/// A warp reads its token's slots 32 at a time and visits those with a row, so a plan made from a
/// mask costs little more than any other.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kRowThreads) spread_fp8_kernel(SpreadFp8Job job, Fp8Grid grid) {
  const auto lane = static_cast<int32_t>(threadIdx.x % kWarp);
  if (blockIdx.x < grid.padding_blocks) {
    hold_scales(job.scales, grid.padding_blocks);
    return zero_padding<uint8_t, kAligned>(job.codes, job.row_map, grid.padding_blocks,
                                           [&](int64_t row) {
                                             for (int64_t b = lane; b < job.scales.rows; b += kWarp)
                                               row_of<float>(job.scales, b)[row] = job.scale(0);
                                           });
  }
  const ThreadPartition partition = grid.partition;
  const int64_t hidden = job.x.cols;
  const uint32_t block = blockIdx.x - grid.padding_blocks;
  const int64_t token = partition.item(block);
  const int64_t first =
      (int64_t{partition.chunk(block)} * partition.lanes() + partition.lane()) * kCodes;
  if (token + grid.lead < job.x.rows && first < hidden)
    prefetch_to_l2(row_of<T>(job.x, token + grid.lead) + first);
  await_inputs();
  const int64_t warp_first = first - lane * kCodes;
  if (token >= job.x.rows || warp_first >= hidden) return;

  const auto row_at = [&](int64_t choice) {
    return choice < job.row_map.k
               ? job.row_map.row(static_cast<int32_t>(token), static_cast<int32_t>(choice))
               : -1;
  };
  int32_t next = row_at(lane);
  float values[kCodes];
  load_columns<T, kAligned>(row_of<T>(job.x, token), first, hidden, values);
  const float scale = job.scale(largest_of_block(values, job.block));
  const uint4 codes = kAligned ? encode(values, 1 / scale) : interleaved(encode(values, 1 / scale));
  const auto count = static_cast<int>(lesser<int64_t>(hidden - warp_first, kWarp * kCodes));
  const bool leads = first < hidden && (first & (job.block - 1)) == 0;
  const int64_t scale_index = first >> (__ffs(job.block) - 1);

  for (int64_t choice = 0; choice < job.row_map.k; choice += kWarp) {
    const int32_t mine = next;
    next = row_at(choice + kWarp + lane);
    for (uint32_t live = ballot(mine >= 0); live != 0; live &= live - 1) {
      const int32_t row = shuffle(mine, __ffs(static_cast<int>(live)) - 1);
      store_codes<kAligned>(row_of<uint8_t>(job.codes, row) + warp_first, count, lane, codes);
      if (leads) store_held(row_of<float>(job.scales, scale_index) + row, scale);
    }
  }
}

}  // namespace
}  // namespace cuda

void backend::spread_fp8(const Cuda& device, const SpreadFp8Job& job) {
  using namespace cuda;
  const Fp8Grid grid{ThreadPartition::of(greater<int64_t>(vectors_per_row(job.codes), kWarp)),
                     count_padding_blocks(job.codes.rows),
                     static_cast<uint32_t>(kFp8LeadBytes / kVectorBytes / vectors_per_row(job.x))};
  visit_float(job.x.dtype, [&](auto type) {
    visit_alignment({job.x, job.codes}, [&](auto aligned) {
      launch<spread_fp8_kernel<decltype(type), decltype(aligned)::value>>(
          device, grid.padding_blocks + grid.partition.blocks(job.x.rows),
          Block(kRowThreads, kFp8SharedBytes), job, grid);
    });
  });
}

}  // namespace tokenyard::detail
