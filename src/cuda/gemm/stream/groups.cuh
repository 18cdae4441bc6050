// This finds the groups of slots that share one pass over an expert's weights.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {

constexpr int kGroupingThreads = 1024;
constexpr int64_t kGroupWords = sizeof(SlotGroup) / sizeof(int32_t);

/// Up to this many experts are counted in shared memory.
constexpr int kSharedCounts = 1024;

/// One block lists the groups, and marks the spare entries. Their order, and which of an expert's
/// slots share one, vary from run to run and change no result. `job.rows` holds each slot's rank
/// among its expert's meanwhile.
__device__ __forceinline__ void list_in_block(const StreamJob& job) {
  __shared__ int32_t few_counts[kSharedCounts];
  __shared__ int32_t listed;
  int32_t* const counts = job.num_experts <= kSharedCounts ? few_counts : job.counts;
  const auto for_own = [](int32_t end, auto visit) {
    for (int64_t i = threadIdx.x; i < end; i += blockDim.x) visit(static_cast<int32_t>(i));
  };
  if (threadIdx.x == 0) listed = 0;
  await_inputs();
  const int32_t first_expert = static_cast<int32_t>(threadIdx.x) < job.num_slots()
                                   ? job.expert(static_cast<int32_t>(threadIdx.x))
                                   : -1;
  const auto expert_of = [&](int32_t slot) {
    return static_cast<uint32_t>(slot) < blockDim.x ? first_expert : job.expert(slot);
  };
  for_own(job.num_experts, [&](int32_t expert) { counts[expert] = 0; });
  // A spare entry is all -1. Storing it whole would touch nine times as many sectors.
  for (int64_t i = threadIdx.x; i < job.most_groups() * kGroupWords; i += blockDim.x)
    reinterpret_cast<int32_t*>(job.groups)[i] = -1;
  __syncthreads();
  for_own(job.num_slots(), [&](int32_t slot) {
    const int32_t expert = expert_of(slot);
    job.rows[slot] = expert < 0 ? -1 : atomicAdd(counts + expert, 1);
  });
  __syncthreads();
  for_own(job.num_experts, [&](int32_t expert) {  // A count becomes the expert's first entry.
    const int32_t teams = (counts[expert] + job.team * kGroupSlots - 1) / (job.team * kGroupSlots);
    if (teams > 0) counts[expert] = atomicAdd(&listed, teams * job.team);
  });
  __syncthreads();
  for_own(job.num_slots(), [&](int32_t slot) {
    const int32_t expert = expert_of(slot);
    if (expert < 0) return;
    const int32_t rank = job.rows[slot];
    SlotGroup& group = job.groups[counts[expert] + rank / kGroupSlots];
    group.slots[rank % kGroupSlots] = job.rows[slot] = slot;
    if (rank % kGroupSlots == 0) group.expert = expert;
  });
}

/// With at most 32 slots, one warp finds the group that `slot` leads faster than a launch would.
__device__ inline void find_group(const StreamJob& job, int32_t slot, SlotGroup& group) {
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

TOKENYARD_INLINE bool lists_groups(const StreamJob& job) {
  return job.num_slots() > kWarp || job.team > 1;
}

}  // namespace tokenyard::detail::cuda
