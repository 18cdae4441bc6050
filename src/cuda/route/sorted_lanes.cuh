#pragma once

#include <cstdint>

#include "core/route/job.h"
#include "cuda/common/tuning.h"
#include "cuda/common/words.cuh"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// One warp picks up to 32 of a token's experts, when each lane can hold a run of kRun in
/// registers.
///
/// A lane sorts its keys, without their ids. A pick takes the best head, from the lowest lane that
/// has it. Only at the end does each pick look its key up in that lane's run.
template <int kRun>
class SortedLanes {
 public:
  struct alignas(16) Keys {
    uint32_t values[kRun];
  };

  /// `runs` is shared memory for the warp's 32 lanes.
  __device__ SortedLanes(Keys* runs, const Keys& own) : runs_(runs), sorted_(own) {
    runs[lane()] = own;
    // This is batcher's odd-even merge sort.
#pragma unroll
    for (int p = 1; p < kRun; p *= 2) {
#pragma unroll
      for (int step = p; step > 0; step /= 2) {
#pragma unroll
        for (int i = 0; i + step < kRun; ++i) {
          const bool is_pair = i >= step % p && (i - step % p) / step % 2 == 0 &&
                               i / (2 * p) == (i + step) / (2 * p);
          if (is_pair) order(sorted_.values[i], sorted_.values[i + step]);
        }
      }
    }
  }

  /// Each group must be a power of two of whole lanes, and rank by at most two keys.
  __device__ void limit_to_groups(const RouteJob& job, int lanes) {
    uint32_t first = sorted_.values[0];
    uint32_t second = sorted_.values[1];
    for (int mask = 1; mask < lanes; mask *= 2) {
      const uint32_t other = shuffle_xor(first, mask);
      second = greater(greater(second, shuffle_xor(second, mask)), lesser(first, other));
      first = greater(first, other);
    }
    const uint32_t rank =
        key_of(job.group_top == 1 ? value_of(first) : value_of(first) + value_of(second));
    int ahead = 0;
#pragma unroll 8
    for (int group = 0; group < job.groups; ++group) {
      ahead +=
          shuffle(rank, group * lanes) >= rank + ((group + 1) * lanes <= lane() ? 0 : 1) ? 1 : 0;
    }
    if (ahead >= job.top_groups) sorted_.values[0] = kExcludedKey;
  }

  /// This returns the best expert in lane 0, the next in lane 1 and so on, and -1 from lane k on.
  __device__ int pick(int k) {
    const uint32_t own_bit = 1U << lane();
    const uint32_t up_to_own = own_bit | (own_bit - 1);
    uint32_t key = 0;
    uint32_t holders = 1;
#pragma unroll 2
    for (int round = 0; round < k; ++round) {
      const uint32_t best = warp_max(sorted_.values[0]);
      const uint32_t tied = ballot(sorted_.values[0] == best);
      const bool wins = (tied & up_to_own) == own_bit;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (wins) sorted_.values[i] = i + 1 < kRun ? sorted_.values[(i + 1) % kRun] : kExcludedKey;
      }
      if (round == lane()) {
        key = best;
        holders = tied;
      }
    }
    // Equal keys from one lane are picked in a row, and stand for its equal experts in order.
    const int holder = __ffs(static_cast<int>(holders)) - 1;
    const bool same_key = shuffle_up(key, 1) == key;
    const bool same_holder = shuffle_up(holder, 1) == holder;
    const uint32_t starts = ballot(!same_key || !same_holder) | 1U;
    __syncwarp();
    if (lane() >= k) return -1;
    const Keys run = runs_[holder];
    uint32_t matches = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) matches |= run.values[i] == key ? 1U << i : 0;
    for (uint32_t bit = own_bit; (starts & bit) == 0; bit >>= 1) matches &= matches - 1;
    return holder * kRun + __ffs(static_cast<int>(matches)) - 1;
  }

 private:
  __device__ static void order(uint32_t& high, uint32_t& low) {
    const uint32_t least = lesser(high, low);
    high = greater(high, low);
    low = least;
  }

  const Keys* runs_;
  Keys sorted_;
};

}  // namespace tokenyard::detail::cuda
