// These jobs describe the plans, with the index rules that all back ends share.
#pragma once

#include "core/common.h"
#include "core/order.h"

namespace tokenyard::detail {

/// This reads a [T, k] table of ids in the order in which slots get their rows.
struct IdSequence {
  ConstMatrix ids;
  int32_t limit;  // Ids outside [0, limit) are skipped.
  bool by_choice;

  struct Place {
    uint32_t token;
    uint32_t choice;
  };

  [[nodiscard]] TOKENYARD_INLINE int32_t size() const {
    return static_cast<int32_t>(ids.rows * ids.cols);
  }

  [[nodiscard]] TOKENYARD_INLINE Place place(uint32_t position) const {
    const auto period = static_cast<uint32_t>(by_choice ? ids.rows : ids.cols);
    const uint32_t slow = position / period;
    const uint32_t fast = position % period;
    return by_choice ? Place{fast, slow} : Place{slow, fast};
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t slot(uint32_t position) const {
    if (!by_choice) return static_cast<int32_t>(position);
    const Place at = place(position);
    return static_cast<int32_t>(at.token * ids.cols + at.choice);
  }

  /// Skipped ids become `limit`, so they sort last.
  [[nodiscard]] TOKENYARD_INLINE int32_t key(int64_t id) const {
    return checked_index(id, limit) < 0 ? limit : static_cast<int32_t>(id);
  }
};

struct PlanJob {
  IdSequence experts;
  int32_t capacity;  // It is -1 if there is none.
  int32_t align;
  int32_t num_rows;
  int32_t* rows;
  int32_t* sources;
  int32_t* counts;
  int32_t* offsets;
  int32_t* demand;

  [[nodiscard]] TOKENYARD_INLINE int32_t kept(int32_t asked) const {
    return capacity < 0 ? asked : lesser(asked, capacity);
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t segment_size(int32_t asked) const {
    const auto size = static_cast<uint32_t>(capacity < 0 ? asked : capacity);
    const auto step = static_cast<uint32_t>(align);
    return static_cast<int32_t>(step == 1 ? size : (size + step - 1) / step * step);
  }

  TOKENYARD_INLINE void record_expert(int32_t expert, int32_t offset, int32_t asked) const {
    const int32_t start = lesser(offset, num_rows);  // Only a mask can ask for more rows.
    counts[expert] = lesser(kept(asked), num_rows - start);
    demand[expert] = asked;
    offsets[expert] = start;
    if (expert + 1 == experts.limit)
      offsets[expert + 1] = start + lesser(segment_size(asked), num_rows - start);
  }

  /// This gives `slot` the place `rank` in the segment at `offset`, if the capacity allows.
  TOKENYARD_INLINE void assign_row(int32_t slot, int32_t offset, int32_t rank) const {
    const bool fits = (capacity < 0 || rank < capacity) && rank < num_rows - offset;
    rows[slot] = fits ? offset + rank : -1;
    if (fits) sources[offset + rank] = slot;
  }
};

/// This applies `plan`'s capacity by priority. Expert e's slots, ascending, are queue[starts[e]] up
/// to queue[starts[e + 1]], and the skipped ones already have their rows.
struct KeepJob {
  PlanJob plan;
  ConstMatrix priorities;
  const int32_t* queue;
  const int32_t* starts;

  /// Keys are searched a byte at a time, from the top down to this bit.
  [[nodiscard]] TOKENYARD_INLINE int lowest_bit() const {
    return priorities.dtype == DType::kFloat64 ? 0 : 32;
  }

  [[nodiscard]] TOKENYARD_INLINE uint64_t key(double priority) const {
    return lowest_bit() == 0 ? key_of(priority)
                             : uint64_t{key_of(static_cast<float>(priority))} << 32;
  }
};

/// This calls visit(is_set), where is_set(token, expert) tells whether a mask's element is nonzero.
TOKENYARD_CALLS_ANY
template <class Visit>
TOKENYARD_INLINE void visit_mask(const ConstMatrix& mask, Visit&& visit) {
  const bool has_sign_bit = is_float(mask.dtype);  // That bit does not count.
  const auto as = [&](auto word) {
    using Word = decltype(word);
    const auto counted = static_cast<Word>(static_cast<Word>(~word) >> (has_sign_bit ? 1 : 0));
    visit([&mask, counted](int64_t token, int64_t expert) {
      return (row_of<Word>(mask, token)[expert] & counted) != 0;
    });
  };
  switch (size_of(mask.dtype)) {
    case 1:
      return as(uint8_t{});
    case 2:
      return as(uint16_t{});
    case 4:
      return as(uint32_t{});
    default:
      return as(uint64_t{});
  }
}

/// A RowMap holds the two directions of a plan, from slots to rows and back.
struct RowMap {
  const int32_t* rows;
  const int32_t* sources;
  int32_t num_tokens;
  int32_t k;
  int32_t num_rows;

  [[nodiscard]] TOKENYARD_INLINE int32_t row(int32_t token, int32_t choice) const {
    return checked_index(rows[token * k + choice], num_rows);
  }

  /// This is a slot's row, or -1 if it has none or the row is another slot's.
  [[nodiscard]] TOKENYARD_INLINE int32_t own_row(int32_t slot) const {
    const int32_t found = checked_index(rows[slot], num_rows);
    return found >= 0 && sources[found] == slot ? found : -1;
  }

  /// This asks the slot too, so that no row of a hand-made plan is left unwritten.
  [[nodiscard]] TOKENYARD_INLINE bool is_padding(int32_t row) const {
    const int32_t slot = checked_index(sources[row], num_tokens * k);
    return slot < 0 || rows[slot] != row;
  }
};

/// `out` gets `start` plus the running sum down each column of `in`, which it may be. Sums wrap.
struct CumsumJob {
  ConstMatrix in;
  Matrix out;
  int32_t start;
};

}  // namespace tokenyard::detail
