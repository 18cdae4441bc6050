// Finds the groups of slots that share one pass over an expert's weights.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {

constexpr int kGroupingThreads = 1024;

/// One block lists the groups, in any order, and marks the spare entries. Every eighth slot of an
/// expert leads one. `job.rows` holds the slots' experts meanwhile.
static __global__ void __launch_bounds__(kGroupingThreads) group_kernel(StreamJob job) {
  __shared__ int32_t count;
  const auto for_own = [](int32_t begin, int32_t end, auto visit) {
    for (int64_t i = int64_t{begin} + threadIdx.x; i < end; i += kGroupingThreads)
      visit(static_cast<int32_t>(i));
    __syncthreads();
  };
  if (threadIdx.x == 0) count = 0;
  await_inputs();
  for_own(0, job.num_slots(), [&](int32_t slot) { job.rows[slot] = job.expert(slot); });
  for_own(0, job.num_slots(), [&](int32_t slot) {
    const int32_t expert = job.rows[slot];
    int earlier = 0;
#pragma unroll 16
    for (int32_t other = 0; other < slot; ++other) earlier += job.rows[other] == expert ? 1 : 0;
    if (expert < 0 || earlier % kGroupSlots != 0) return;
    Group& group = job.groups[atomicAdd(&count, 1)];
    group = {expert, {-1, -1, -1, -1, -1, -1, -1, -1}};
    int size = 0;
    for (int64_t first = slot; first < job.num_slots(); first += kWarp) {
      uint32_t joining = 0;
#pragma unroll
      for (int i = 0; i < kWarp; ++i)
        joining |= first + i < job.num_slots() && job.rows[first + i] == expert ? 1U << i : 0;
      for (; joining != 0 && size < kGroupSlots; joining &= joining - 1)
        group.slots[size++] = static_cast<int32_t>(first) + __ffs(static_cast<int>(joining)) - 1;
    }
  });
  for_own(count, job.most_groups(), [&](int32_t spare) { job.groups[spare].expert = -1; });
  for_own(0, job.num_slots(),
          [&](int32_t slot) { job.rows[slot] = job.rows[slot] < 0 ? -1 : slot; });
}

/// The same for as many slots as it has threads, which is much quicker. Each marks the slots that
/// share its expert.
static __global__ void __launch_bounds__(kGroupingThreads) group_few_kernel(StreamJob job) {
  alignas(16) __shared__ int32_t experts[kGroupingThreads];
  __shared__ int32_t count;
  const auto slot = static_cast<int32_t>(threadIdx.x);
  if (slot == 0) count = 0;
  await_inputs();
  const int32_t expert = experts[slot] = slot < job.num_slots() ? job.expert(slot) : -1;
  __syncthreads();
  Group* group = nullptr;
  for (int first = 0, earlier = 0, size = 0; expert >= 0 && first < job.num_slots(); first += kWarp) {
    uint32_t same = 0;
#pragma unroll
    for (int i = 0; i < kWarp; ++i) same |= experts[first + i] == expert ? 1U << i : 0;
    if (first <= slot) {
      const uint32_t before = slot - first < kWarp ? (1U << (slot - first)) - 1 : ~0U;
      earlier += __popc(same & before);
      same &= ~before;
      if (same == 0) continue;
      if (earlier % kGroupSlots != 0) break;
      group = job.groups + atomicAdd(&count, 1);
      *group = {expert, {-1, -1, -1, -1, -1, -1, -1, -1}};
    }
    for (; same != 0 && size < kGroupSlots; same &= same - 1)
      group->slots[size++] = first + __ffs(static_cast<int>(same)) - 1;
  }
  __syncthreads();
  if (slot >= count && slot < job.most_groups()) job.groups[slot].expert = -1;
  if (slot < job.num_slots()) job.rows[slot] = expert < 0 ? -1 : slot;
}

/// With at most 32 slots, one warp finds the group that `slot` leads faster than a launch would.
__device__ inline void find_group(const StreamJob& job, int32_t slot, Group& group) {
  const int lane = static_cast<int>(threadIdx.x);
  const int32_t own = lane < job.num_slots() ? job.expert(lane) : -1;
  const int32_t expert = shuffle(own, slot);
  const uint32_t same = ballot(own == expert);
  const int earlier = __popc(same & ((1U << slot) - 1));
  const int place = __popc(same & ((1U << lane) - 1)) - earlier;
  if (lane < kGroupSlots) group.slots[lane] = -1;
  __syncwarp();
  if (own == expert && lane >= slot && place < kGroupSlots) group.slots[place] = lane;
  if (lane == 0) group.expert = earlier % kGroupSlots == 0 ? expert : -1;
  if (job.is_first && blockIdx.x == 0 && lane < job.num_slots())
    job.rows[lane] = own < 0 ? -1 : lane;
}

TOKENYARD_INLINE bool lists_groups(const StreamJob& job) { return job.num_slots() > kWarp; }

inline void list_groups(const Cuda& device, const StreamJob& job) {
  job.num_slots() <= kGroupingThreads ? launch<group_few_kernel>(device, 1, static_cast<int>(round_up(job.num_slots(), kWarp)), job)
                                      : launch<group_kernel>(device, 1, kGroupingThreads, job);
}

}  // namespace tokenyard::detail::cuda
