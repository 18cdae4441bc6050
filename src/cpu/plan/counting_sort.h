#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arena.h"
#include "core/plan/jobs.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail::cpu {

/// This ranks each position of an id sequence among the earlier ones with the same key. Threads
/// take chunks of the sequence, and each chunk has its own row of counters.
class CountingSort {
 public:
  CountingSort(Arena& arena, int32_t size, int32_t limit)
      : num_keys_(limit),
        chunks_(size, std::max(kElementsPerTask / 4, num_keys_)),
        counters_(arena.take<int32_t>(chunks_.count * num_keys_)) {}

  /// This calls on_key(key, total) for each valid key, in ascending order.
  template <class OnKey>
  void count(const Cpu& device, const IdSequence& sequence, OnKey&& on_key) const {
    std::fill_n(counters_, chunks_.count * num_keys_, 0);
    rank(device, sequence, [](int32_t, int32_t, int32_t) {});
    for (int32_t key = 0; key < sequence.limit; ++key) {
      on_key(key, chunks_.accumulate(counters_ + key, num_keys_, 0));
    }
  }

  /// After count(), this calls on_slot(slot, key, rank) for each slot, even one that is skipped.
  template <class OnSlot>
  void rank(const Cpu& device, const IdSequence& sequence, OnSlot&& on_slot) const {
    for_each(device, chunks_.count, kElementsPerTask, [&](int64_t chunk) {
      int32_t* counters = counters_ + chunk * num_keys_;
      const auto end = static_cast<uint32_t>(chunks_.end(chunk));
      for (auto position = static_cast<uint32_t>(chunks_.begin(chunk)); position < end;
           ++position) {
        const auto [token, choice] = sequence.place(position);
        const int32_t key = sequence.key(integer_at(sequence.ids, token, choice));
        on_slot(sequence.slot(position), key, key < sequence.limit ? counters[key]++ : 0);
      }
    });
  }

 private:
  int64_t num_keys_;
  Chunks chunks_;
  int32_t* counters_;
};

}  // namespace tokenyard::detail::cpu
