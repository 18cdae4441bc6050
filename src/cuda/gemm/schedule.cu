// This turns a plan into a Schedule, in one launch. Block 0 lays out the experts' tiles, and in the
// other blocks a thread records a row.
#include "core/backend.h"
#include "cuda/common/block_scan.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarp;
/// Sorting compares every pair. With more experts than this, no one of them holds up the rest.
constexpr int kMostSorted = 1024;

/// This finds where each lane's segment ends without its padding. The warp searches them one at a
/// time.
__device__ int32_t trimmed(const int32_t* sources, int32_t begin, int32_t end) {
  constexpr int kLoads = 8;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  for (uint32_t padded = ballot(begin < end && sources[end - 1] < 0); padded != 0;
       padded &= padded - 1) {
    const int owner = __ffs(static_cast<int>(padded)) - 1;
    const int32_t first = shuffle(begin, owner);
    int32_t found = first;
    for (int32_t top = shuffle(end, owner); top > first && found == first; top -= kLoads * kWarp) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int32_t row = top - 1 - i * kWarp - lane;
        if (row >= first && sources[row] >= 0) found = greater(found, row + 1);
      }
      found = static_cast<int32_t>(warp_max(found));
    }
    if (lane == owner) end = found;
  }
  return end;
}

__device__ void lay_out_tiles(const ScheduleJob& job) {
  using Scan = BlockScan<kThreads>;
  __shared__ Scan::Storage storage;
  __shared__ int32_t ends[kThreads];
  const int thread = static_cast<int>(threadIdx.x);
  const int32_t num_experts = job.out.num_experts;

  // Offsets that fall would make segments overlap, so then all are left empty.
  uint32_t falls = 0;
  for (int64_t e = thread; e < num_experts; e += kThreads)
    falls |= job.offset(static_cast<int32_t>(e)) > job.offset(static_cast<int32_t>(e) + 1) ? 1 : 0;
  const bool rises = Scan::run(storage, falls, 0).total == 0;
  const auto offset = [&](int64_t e) {
    return rises ? job.offset(static_cast<int32_t>(lesser<int64_t>(e, num_experts))) : 0;
  };

  int32_t tiles = 0;
  for (int64_t first = 0; first < num_experts; first += kThreads) {
    const int place = thread % kWarp * kWarps + thread / kWarp;  // All warps then search.
    ends[place] = trimmed(job.row_map.sources, offset(first + place), offset(first + place + 1));
    __syncthreads();
    const int64_t expert = first + thread;
    Segment own{static_cast<int32_t>(expert), offset(expert), ends[thread], 0};
    const Scan::Sums sums = Scan::run(storage, own.tiles(), 0);
    own.first_tile = tiles + static_cast<int32_t>(sums.before);
    if (expert < num_experts) job.record_segment(own);
    tiles += static_cast<int32_t>(sums.total);
  }
  if (thread != 0) return;
  *job.out.num_tiles = tiles;
  *job.out.claimed = 0;
}

__device__ void sort_by_length(const Schedule& schedule) {
  __shared__ int32_t lengths[kMostSorted];
  const int32_t count = schedule.num_experts;
  const bool sorts = count <= kMostSorted;
  for (int e = static_cast<int>(threadIdx.x); sorts && e < count; e += kThreads)
    // This thread wrote the segment.
    lengths[e] = schedule.segments[e].end - schedule.segments[e].begin;
  __syncthreads();
  for (int64_t e = threadIdx.x; e < count; e += kThreads) {
    int64_t place = sorts ? 0 : e;
    if (sorts) {
      const int32_t own = lengths[e];
#pragma unroll 8
      for (int other = 0; other < count; ++other)
        place += lengths[other] >= own + (other < e ? 0 : 1) ? 1 : 0;
    }
    schedule.longest_first[place] = schedule.segments[e];
  }
}

__global__ void __launch_bounds__(kThreads) schedule_kernel(ScheduleJob job) {
  await_inputs();
  if (blockIdx.x == 0) {
    lay_out_tiles(job);
    if (job.sorts) sort_by_length(job.out);
    return;
  }
  const int64_t row = int64_t{blockIdx.x - 1} * kThreads + threadIdx.x;
  if (row >= job.row_map.num_rows) return;
  job.record_row(static_cast<int32_t>(row), [&](int32_t token, int32_t choice) {
    return float_at(job.weights, token, choice);
  });
}

}  // namespace
}  // namespace cuda

void backend::schedule(const Cuda& device, const ScheduleJob& job) {
  using namespace cuda;
  launch<schedule_kernel>(device, 1 + ceil_div(job.row_map.num_rows, kThreads), kThreads, job);
}

}  // namespace tokenyard::detail
