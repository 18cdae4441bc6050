// A set of small indices in shared memory. It forgets the order in which they were added.
#pragma once

#include <cstdint>

#include "core/move/jobs.h"
#include "cuda/move/tuning.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// This has a bit for each index below kSetSize. A summary bit says that a word has any.
struct IndexSet {
  static constexpr int kWords = kSetSize / kWarp;
  static constexpr int kSummaries = kWords / kWarp;

  uint32_t summary[kSummaries];
  uint32_t words[kWords];

  /// One warp prepares the set for indices below `size`.
  __device__ void clear(int size) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    for (int word = lane; word * kWarp < size; word += kWarp) words[word] = 0;
    if (lane < kSummaries) summary[lane] = 0;
  }

  __device__ void insert(uint32_t index) {
    const uint32_t word = index / kWarp;
    atomicOr(&words[word], 1U << (index % kWarp));
    atomicOr(&summary[word / kWarp], 1U << (word % kWarp));
  }
};

/// This walks an IndexSet in ascending order. A whole warp must construct it together.
class SetWalker {
 public:
  __device__ explicit SetWalker(const IndexSet& set) : set_(set) {
    const uint32_t lane = threadIdx.x % kWarp;
    groups_ = ballot(lane < IndexSet::kSummaries && set.summary[lane % IndexSet::kSummaries] != 0);
  }

  [[nodiscard]] __device__ bool done() const { return (groups_ | words_ | bits_) == 0; }

  /// This gives -1 past the end.
  __device__ int32_t next() {
    if (done()) return -1;
    if (bits_ == 0) {
      if (words_ == 0) {
        group_ = take_lowest(groups_);
        words_ = set_.summary[group_];
      }
      word_ = group_ * kWarp + take_lowest(words_);
      bits_ = set_.words[word_];
    }
    return word_ * kWarp + take_lowest(bits_);
  }

 private:
  __device__ static int take_lowest(uint32_t& bits) {
    const int lowest = __ffs(static_cast<int>(bits)) - 1;
    bits &= bits - 1;
    return lowest;
  }

  const IndexSet& set_;
  uint32_t groups_;
  uint32_t words_ = 0;
  uint32_t bits_ = 0;
  int group_ = 0;
  int word_ = 0;
};

/// This finds an IndexSet's n-th index, for another n in each lane. A whole warp must use it
/// together.
class SetRanks {
 public:
  /// The set holds indices below `size`.
  __device__ SetRanks(const IndexSet& set, int size) : set_(set) {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    int own = 0;
    for (int word = lane * kShare; word < (lane + 1) * kShare && word * kWarp < size; ++word)
      own += __popc(set.words[word]);
    int running = own;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const int earlier = shuffle_up(running, distance);
      running += lane >= distance ? earlier : 0;
    }
    before_ = running - own;
    count_ = shuffle(running, kWarp - 1);
  }

  [[nodiscard]] __device__ int count() const { return count_; }

  /// This gives -1 past the end.
  [[nodiscard]] __device__ int32_t at(int n) const {
    int lane = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2)
      lane += shuffle(before_, lane + step) <= n ? step : 0;
    int left = n - shuffle(before_, lane);
    if (n >= count_) return -1;
    int word = lane * kShare;
    for (; __popc(set_.words[word]) <= left; ++word) left -= __popc(set_.words[word]);
    int bit = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2)
      bit += __popc(set_.words[word] & ((1U << (bit + step)) - 1)) <= left ? step : 0;
    return word * kWarp + bit;
  }

 private:
  static constexpr int kShare = IndexSet::kWords / kWarp;  // Each lane counts so many words.

  const IndexSet& set_;
  int before_;
  int count_;
};

/// This says whether most of a plan's slots have no row, as in one made from a mask. The row
/// kernels then give a block to each token, and look at each slot only once.
inline bool is_sparse(const RowMap& row_map) {
  return row_map.k >= kSparseFromChoices && row_map.k <= kSetSize &&
         2 * int64_t{row_map.num_rows} <= int64_t{row_map.num_tokens} * row_map.k;
}

/// This fills `set`, which is clear, with a token's choices that have a row, and calls
/// on_empty(choice) for the others. The whole block must call this.
template <class OnEmpty>
__device__ void find_choices(const RowMap& row_map, int32_t token, IndexSet& set,
                             OnEmpty on_empty) {
  constexpr int kBatch = 4;
  for (int first = static_cast<int>(threadIdx.x); first < row_map.k;
       first += kBatch * kRowThreads) {
    const auto choice = [&](int b) { return first + b * kRowThreads; };
    int32_t rows[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b)
      rows[b] = choice(b) < row_map.k ? row_map.row(token, choice(b)) : -1;
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (rows[b] >= 0) {
        set.insert(choice(b));
      } else if (choice(b) < row_map.k) {
        on_empty(choice(b));
      }
    }
  }
  __syncthreads();
}

/// This clears `set` and prefetches a token's slots. It may come before await_inputs().
__device__ inline void prepare_choices(const RowMap& row_map, int32_t token, IndexSet& set) {
  for (int choice = static_cast<int>(threadIdx.x) * 8; choice < row_map.k;
       choice += kRowThreads * 8) {
    prefetch_to_l2(row_map.rows + int64_t{token} * row_map.k + choice);
  }
  if (threadIdx.x < kWarp) set.clear(row_map.k);
  __syncthreads();
}

}  // namespace tokenyard::detail::cuda
