// These jobs keep a cache's tables and entries on its device, so that the host need learn nothing.
//
// An entry holds all parts of one expert. The first `kept` entries go to the hottest experts. The
// rest are one or two banks, each of a layer's size. A sweep, which is a call that wants every
// expert, puts those that are not kept into a bank, so it evicts nothing else.
#pragma once

#include <cmath>

#include "core/common.h"

namespace tokenyard::detail {

constexpr int32_t kNoBank = -1;
constexpr int kEntryBits = 21;
/// An expert's heat is the logarithm of a count that fades, plus the time. So heats of any age can
/// be compared. Doubling the count adds this much.
constexpr int64_t kHeatOfDoubling = 1 << 16;

struct CacheState {
  int64_t clock;
  int64_t fetched_bytes;
  int32_t filled;  // The kept entries from here on are empty.
  int32_t locked;  // The host may be copying into this bank.
  int32_t num_moves;
};

struct Move {
  int32_t expert;
  int32_t from;  // It is an entry, or -1 for the host.
  int32_t to;
};

/// Experts are numbered through all layers here, and -1 stands for none.
struct CacheTables {
  CacheState* state = nullptr;
  int32_t* entries = nullptr;  // These two are by expert.
  int64_t* heats = nullptr;
  int32_t* owners = nullptr;  // These two are by entry.
  /// In a bank, this is the layer whose expert of the same place the entry holds.
  int32_t* tags = nullptr;
  int32_t* chosen = nullptr;  // These two are scratch for one layer. The first is left at zero.
  Move* moves = nullptr;
  int32_t num_experts = 0;
  int32_t layer_size = 0;  // It counts the experts of the largest layer.
  int32_t size = 0;
  int32_t kept = 0;

  [[nodiscard]] TOKENYARD_INLINE int32_t start_of(int32_t bank) const {
    return kept + bank * layer_size;
  }
};

/// This gives each expert of a call an entry, and lists the moves that will fill them.
///
/// A team of threads runs it. Its `for_each` deals indices out alike on every call, `add` and
/// `raise` are atomic, and `least` is a reduction. Its two counters start at zero.
struct PlaceJob {
  enum class Kind : uint8_t { kClear, kChosen, kSweep };

  Kind kind;
  CacheTables tables;
  int32_t layer = 0;
  int32_t first = 0;  // This is the number of the layer's first expert.
  int32_t num_experts = 0;
  int64_t expert_bytes = 0;
  /// Each of these tells the host whether an expert is kept. It may read them late.
  uint8_t* hints = nullptr;
  /// A graph is replayed without the host's knowledge, so it leaves the lock as it finds it.
  bool sets_lock = true;
  int32_t lock = kNoBank;

  /// The chosen experts are those of `ids`, or with a plan's `offsets` those that have rows.
  ConstMatrix ids = {};
  const int32_t* offsets = nullptr;
  int64_t clock_step = 0;

  /// A sweep prefers this bank, and keeps its first `quota` experts if entries are empty.
  int32_t bank = 0;
  int32_t quota = 0;

  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE void run(Team& team) const {
    if (kind == Kind::kClear) return clear(team);
    const CacheState before = *tables.state;
    const int32_t locked = sets_lock ? lock : before.locked;
    if (kind == Kind::kSweep) {
      sweep(team, bank == locked ? 1 - bank : bank);
    } else {
      place_chosen(team, before.clock + clock_step, locked);
    }
    team.sync();
    const int32_t num_moves = team.counters[kMoves];
    team.for_each(num_experts, [&](int32_t expert) {
      tables.chosen[expert] = 0;
      if (kind == Kind::kSweep || num_moves > 0)
        hints[expert] = checked_index(tables.entries[first + expert], tables.kept) >= 0;
    });
    team.for_each(1, [&](int32_t) {
      *tables.state = {before.clock + clock_step,
                       before.fetched_bytes + team.counters[kFetches] * expert_bytes,
                       num_moves > 0 ? lesser(tables.state->filled, tables.kept) : before.filled,
                       locked, num_moves};
    });
  }

 private:
  static constexpr int kMoves = 0;
  static constexpr int kFetches = 1;
  static constexpr uint64_t kNoVictim = ~uint64_t{0};

  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE void clear(Team& team) const {
    team.for_each(tables.num_experts,
                  [&](int32_t i) { tables.entries[i] = -1, tables.heats[i] = 0; });
    team.for_each(tables.size, [&](int32_t i) { tables.owners[i] = tables.tags[i] = -1; });
    team.for_each(tables.layer_size, [&](int32_t i) { tables.chosen[i] = 0; });
    team.for_each(1, [&](int32_t) { *tables.state = {32 * kHeatOfDoubling, 0, 0, kNoBank, 0}; });
  }

  TOKENYARD_INLINE void give(int32_t entry, int32_t owner) const {
    if (const int32_t old = tables.owners[entry]; old >= 0) tables.entries[old] = -1;
    tables.owners[entry] = owner;
    if (owner >= 0) tables.entries[owner] = entry;
  }

  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE void list(Team& team, const Move& move) const {
    tables.moves[team.add(team.counters[kMoves])] = move;
    if (move.from < 0) team.add(team.counters[kFetches]);
  }

  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE void sweep(Team& team, int32_t own_bank) const {
    team.for_each(tables.size - tables.kept, [&](int32_t i) { give(tables.kept + i, -1); });
    team.sync();
    team.for_each(num_experts, [&](int32_t expert) {
      if (tables.entries[first + expert] >= 0) return;
      const int32_t slot = tables.start_of(own_bank) + expert;
      const bool is_there = slot < tables.size && tables.tags[slot] == layer;
      const int32_t empty = expert < quota ? team.add(tables.state->filled) : tables.kept;
      const int32_t entry = empty < tables.kept ? empty : slot;
      if (!is_there || entry != slot) list(team, {expert, is_there ? slot : -1, entry});
      if (entry == slot) tables.tags[slot] = layer;
      give(entry, first + expert);
    });
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t candidate(int32_t i) const {
    if (offsets != nullptr) return offsets[i + 1] > offsets[i] ? i : -1;
    const auto k = static_cast<int32_t>(ids.cols);
    return checked_index(integer_at(ids, i / k, i % k), num_experts);
  }

  /// This adds one to the count.
  TOKENYARD_INLINE static int64_t warmed(int64_t heat, int64_t now) {
    const float gap = static_cast<float>(lesser(heat, now) - greater(heat, now)) / kHeatOfDoubling;
    return greater(heat, now) + static_cast<int32_t>(log2f(1 + exp2f(gap)) * kHeatOfDoubling);
  }

  /// This finds the thread's best victim, with its heat above its entry. Empty ones come first.
  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE uint64_t coldest(Team& team, int32_t locked) const {
    uint64_t best = kNoVictim;
    team.for_each(tables.size, [&](int32_t entry) {
      const int32_t owner = tables.owners[entry];
      const int32_t own = checked_index(owner - first, num_experts);
      const bool is_locked = locked != kNoBank &&
                             checked_index(entry - tables.start_of(locked), tables.layer_size) >= 0;
      if (is_locked || (own >= 0 && tables.chosen[own] > 0)) return;
      const uint64_t heat = owner < 0 ? 0 : tables.heats[owner] + 1;
      best = lesser(best, heat << kEntryBits | entry);
    });
    return best;
  }

  TOKENYARD_CALLS_ANY
  template <class Team>
  TOKENYARD_INLINE void place_chosen(Team& team, int64_t now, int32_t locked) const {
    const auto count = offsets != nullptr ? num_experts : static_cast<int32_t>(ids.rows * ids.cols);
    team.for_each(count, [&](int32_t i) {
      const int32_t expert = candidate(i);
      if (expert < 0) return;
      const int32_t entry = tables.entries[first + expert];
      const int64_t heat = tables.heats[first + expert];
      if (team.add(tables.chosen[expert]) > 0) return;
      tables.heats[first + expert] = warmed(heat, now);
      if (entry < 0) list(team, {expert, -1, -1});
    });
    team.sync();
    const int32_t misses = team.counters[kMoves];
    uint64_t own = misses > 0 ? coldest(team, locked) : kNoVictim;
    for (int32_t i = 0; i < misses; ++i) {
      if (team.least(own) != own) continue;
      const auto entry = static_cast<int32_t>(own % (1U << kEntryBits));
      tables.moves[i].to = entry;
      tables.tags[entry] = -1;
      give(entry, first + tables.moves[i].expert);
      team.raise(tables.state->filled, entry + 1);
      own = coldest(team, locked);
    }
  }
};

/// This is one array of a layer, such as the up weight's scales.
struct Part {
  const std::byte* source = nullptr;  // It is the first expert's, in host memory.
  int64_t stride = 0;
  int64_t bytes = 0;
  int64_t offset = 0;  // This is its place within an entry.
};

/// Each weight has its values, or else codes, scales, and zeros or row scales.
constexpr int kMostParts = 6;

/// This carries out the moves.
struct FetchJob {
  const CacheState* state = nullptr;
  const Move* moves = nullptr;
  std::byte* memory = nullptr;
  int64_t entry_bytes = 0;
  int64_t used_bytes = 0;  // This layer fills so much of an entry.
  Part parts[kMostParts] = {};

  [[nodiscard]] TOKENYARD_INLINE std::byte* in_entry(int32_t entry, const Part& part) const {
    return memory + entry * entry_bytes + part.offset;
  }
  [[nodiscard]] TOKENYARD_INLINE const std::byte* source(const Move& move, const Part& part) const {
    return move.from < 0 ? part.source + move.expert * part.stride : in_entry(move.from, part);
  }
};

}  // namespace tokenyard::detail
