#pragma once

#include <cstdint>

#include "core/route/job.h"
#include "cuda/common/tuning.h"
#include "cuda/common/words.cuh"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// One warp picks a token's best experts, one after another.
///
/// The keys lie in shared memory, in a column of every 32nd expert for each lane, and a lane keeps
/// its column's best in registers. A pick takes the best of those, and then the whole warp searches
/// the winner's column for its next best. So a pick costs the same for up to 1,024 experts.
class Tournament {
 public:
  /// It needs so many words of shared memory.
  TOKENYARD_INLINE static int words(int num_experts, int groups) {
    return cell(num_experts) + 2 * groups;
  }

  __device__ Tournament(uint32_t* memory, int num_experts)
      : keys_(memory), num_experts_(num_experts) {}

  /// A lane enters its own experts, in ascending order.
  __device__ void enter(int expert, uint32_t key) {
    keys_[cell(expert)] = key;
    if (key > best_key_) {
      best_key_ = key;
      best_expert_ = expert;
    }
  }

  /// This excludes the experts outside the best groups.
  __device__ void limit_to_groups(const RouteJob& job) {
    uint32_t* ranks = keys_ + words(num_experts_, 0);
    const int size = job.group_size;
    __syncwarp();
    rank_groups(job, size, ranks);
    __syncwarp();
    uint32_t* ahead = ranks + job.groups;
    if (job.groups > 2 * kWarp) {
      bisect_groups(ranks, job.groups, job.top_groups, ahead);
    } else {
      for (int group = lane(); group < job.groups; group += kWarp)
        ahead[group] = count_ahead(ranks, job.groups, group);
    }
    __syncwarp();
    best_key_ = kExcludedKey;
    const float inverse = 1 / static_cast<float>(size);
#pragma unroll 4
    for (int expert = lane(); expert < num_experts_; expert += kWarp) {
      // Half an expert's margin is far more than the rounding error.
      const auto group = static_cast<int>((static_cast<float>(expert) + 0.5F) * inverse);
      enter(expert,
            static_cast<int>(ahead[group]) < job.top_groups ? keys_[cell(expert)] : kExcludedKey);
    }
  }

  /// This removes the best expert and returns it in all lanes. A __syncwarp() must follow the
  /// entries.
  __device__ int pick() {
    const uint32_t winner = best_of_warp(best_key_, best_expert_).expert;
    const auto column = static_cast<int>(winner % kWarp);
    Entry next{kExcludedKey, 0};
#pragma unroll 1
    for (int expert = lane() * kWarp + column; expert < num_experts_; expert += kWarp * kWarp) {
      // From here on, only this lane touches this cell.
      if (expert == static_cast<int>(winner)) keys_[cell(expert)] = kExcludedKey;
      const uint32_t key = keys_[cell(expert)];
      if (key > next.key) next = {key, static_cast<uint32_t>(expert)};
    }
    next = best_of_warp(next.key, next.expert);
    if (lane() == column) {
      best_key_ = next.key;
      best_expert_ = next.expert;
    }
    return static_cast<int>(winner);
  }

 private:
  struct Entry {
    uint32_t key;
    uint32_t expert;
  };

  /// A gap after every 32 keys puts a column's keys in different banks.
  TOKENYARD_INLINE static int cell(int expert) { return expert + (expert >> 5); }

  __device__ static Entry best_of_warp(uint32_t key, uint32_t expert) {
    const uint32_t best = warp_max(key);
    return {best, warp_min(key == best ? expert : ~0U)};
  }

  /// This counts the groups that beat `group`.
  __device__ static int count_ahead(const uint32_t* ranks, int groups, int group) {
    const uint32_t own = ranks[group];
    int ahead = 0;
#pragma unroll 4
    for (int other = 0; other < groups; ++other)
      ahead += ranks[other] >= own + (other < group ? 0 : 1) ? 1 : 0;
    return ahead;
  }

  /// Comparing all pairs of many groups would take too long. This finds the lowest rank that is
  /// kept, a bit at a time, and gives `ahead` 0 for the groups that stay and `kept` for the others.
  __device__ static void bisect_groups(const uint32_t* ranks, int groups, int kept,
                                       uint32_t* ahead) {
    uint32_t lowest = 0;
    int ties = kept;  // The groups above `lowest` are taken off.
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      int count = 0;
#pragma unroll 8
      for (int group = lane(); group < groups; group += kWarp)
        count += ranks[group] >= (lowest | bit) ? 1 : 0;
      count = warp_sum(count);
      if (count >= kept) {
        lowest |= bit;
      } else {
        ties = kept - count;
      }
    }
    for (int first = 0; first < groups; first += kWarp) {
      const int group = first + lane();
      const uint32_t rank = group < groups ? ranks[group] : kExcludedKey;
      const uint32_t tied = ballot(rank == lowest);
      const bool stays =
          rank > lowest || (rank == lowest && __popc(tied & ((1U << lane()) - 1)) < ties);
      if (group < groups) ahead[group] = stays ? 0 : kept;
      ties -= __popc(tied);
    }
  }

  /// A few adjacent lanes share a group, and sum its best keys.
  __device__ void rank_groups(const RouteJob& job, int size, uint32_t* ranks) const {
    int lanes = kWarp;
    while (lanes > 1 && lanes * job.groups > kWarp) lanes /= 2;
    const int lane_bits = __ffs(lanes) - 1;
    for (int first = 0; first < job.groups; first += kWarp >> lane_bits) {
      const int group = first + (lane() >> lane_bits);
      const int begin = group * size + (lane() & (lanes - 1));
      const int end = group < job.groups ? (group + 1) * size : 0;
      const float sum = job.group_top <= 2 ? sum_of_two(job.group_top, begin, end, lanes)
                                           : sum_of_many(job.group_top, begin, end, lanes);
      if (group < job.groups && (lane() & (lanes - 1)) == 0) ranks[group] = key_of(sum);
    }
  }

  [[nodiscard]] __device__ float sum_of_two(int count, int begin, int end, int lanes) const {
    uint32_t first = kExcludedKey;
    uint32_t second = kExcludedKey;
    const auto offer = [&](uint32_t key) {
      second = greater(second, lesser(first, key));
      first = greater(first, key);
    };
#pragma unroll 4
    for (int expert = begin; expert < end; expert += lanes) offer(keys_[cell(expert)]);
    for (int mask = 1; mask < lanes; mask *= 2) {
      const uint32_t other = shuffle_xor(first, mask);
      second = greater(second, shuffle_xor(second, mask));
      offer(other);
    }
    return count == 1 ? value_of(first) : value_of(first) + value_of(second);
  }

  /// Each pass finds the best entry below the one before.
  [[nodiscard]] __device__ float sum_of_many(int count, int begin, int end, int lanes) const {
    float sum = 0;
    uint64_t ceiling = ~uint64_t{0};
    for (int pass = 0; pass < count; ++pass) {
      uint64_t best = 0;
#pragma unroll 1
      for (int expert = begin; expert < end; expert += lanes) {
        const uint64_t entry = uint64_t{keys_[cell(expert)]} << 32 | static_cast<uint32_t>(expert);
        if (entry < ceiling) best = greater(best, entry);
      }
      best = max_of_lanes(best, lanes);
      sum += value_of(static_cast<uint32_t>(best >> 32));
      ceiling = best;
    }
    return sum;
  }

  uint32_t* keys_;
  int num_experts_;
  uint32_t best_key_ = kExcludedKey;
  uint32_t best_expert_ = 0;
};

}  // namespace tokenyard::detail::cuda
