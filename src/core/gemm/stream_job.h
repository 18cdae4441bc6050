// A StreamJob is one of the two products of a streamed layer.
#pragma once

#include "core/experts/jobs.h"
#include "core/gemm/gates.h"
#include "core/gemm/linear.h"

namespace tokenyard::detail {

constexpr int kGroupSlots = 8;
/// Where slots are many, a team of so many groups shares one pass over packed weights.
constexpr int kTeamGroups = 4;
/// Hopper's wide teams have this many groups, and take this many outputs at a time.
constexpr int kWideTeamGroups = 8;
constexpr int kWideTeamOutputs = 256;

/// These slots have the same expert, and share one pass over its weights.
struct SlotGroup {
  int32_t expert;              // It is -1 in a spare entry.
  int32_t slots[kGroupSlots];  // Unused places hold -1.

  TOKENYARD_INLINE static SlotGroup spare() { return {-1, {-1, -1, -1, -1, -1, -1, -1, -1}}; }
};

TOKENYARD_INLINE int64_t most_groups(int64_t num_slots, int64_t num_experts, int64_t team) {
  const int64_t firsts = lesser(num_slots, num_experts);
  return team * (firsts + (num_slots - firsts) / (team * kGroupSlots));
}

/// In a wide team, each of four lanes dequantises a whole run, and reads its pairs where they lie.
/// So the inputs must follow: the p-th pair of run q meets the places 8p + 2q and the next.
struct TeamOrder {
  /// Rows of inputs are padded to a multiple of this.
  static constexpr int kSize = 4 * kRun;

  /// A pair is two neighbouring bytes, or two nibbles four apart.
  int codes_per_byte = 1;

  [[nodiscard]] TOKENYARD_INLINE int32_t place(int32_t col) const {
    const int32_t in_run = codes_per_byte == 2 ? (col & 24) << 2 | (col & 3) << 3 | (col >> 2 & 1)
                                               : (col & 30) << 2 | (col & 1);
    return (col & -kSize) | (col >> 4 & 6) | in_run;
  }
  [[nodiscard]] TOKENYARD_INLINE int32_t column(int32_t at) const {
    const int32_t in_run = codes_per_byte == 2 ? (at >> 2 & 24) | (at >> 3 & 3) | (at & 1) << 2
                                               : (at >> 2 & 30) | (at & 1);
    return (at & -kSize) | (at & 6) << 4 | in_run;
  }
};

/// Only wide teams have this.
struct WideTeamScratch {
  /// This gets the first product's inputs, in its order.
  Matrix reordered;
  /// The first product writes its results in this order.
  TeamOrder down_order;
  uint32_t* claimed = nullptr;   // Each product counts the pieces that its blocks have taken.
  uint32_t* finished = nullptr;  // Each team counts the columns that the first product has written.
};

/// For each slot that has an expert, out[slot] = linear(in[slot / slots_per_row]). The first of
/// the two jobs activates that, and the second multiplies it by the slot's routing weight.
struct StreamJob {
  ConstMatrix in;
  int32_t slots_per_row;
  ConstMatrix ids;
  int32_t num_experts;
  Linear linear;
  Activation activation;  // It is ungated in the second job.
  ConstMatrix weights;
  Matrix out;
  /// The first product gives each slot its own number in `rows`, or -1 if it is skipped, and may
  /// leave groups for the second.
  bool is_first;
  int32_t* rows;
  SlotGroup* groups;
  /// Each expert's groups start at a multiple of this: 1, kTeamGroups or kWideTeamGroups.
  int32_t team;
  int32_t* counts;  // This is scratch for each expert.
  WideTeamScratch wide;
  /// This is scratch for each slot's input at the LoRA's rank.
  float* low;

  [[nodiscard]] TOKENYARD_INLINE bool has_lora() const { return linear.lora.a.rows > 0; }
  [[nodiscard]] TOKENYARD_INLINE int32_t num_slots() const {
    return static_cast<int32_t>(out.rows);
  }
  [[nodiscard]] TOKENYARD_INLINE int32_t most_groups() const {
    return static_cast<int32_t>(detail::most_groups(out.rows, num_experts, team));
  }
  [[nodiscard]] TOKENYARD_INLINE bool is_gated() const {
    return activation.layout != Activation::Layout::kUngated;
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t expert(int32_t slot) const {
    const auto k = static_cast<int32_t>(ids.cols);
    return checked_index(
        ids.stride == k ? integer_at(ids, 0, slot) : integer_at(ids, slot / k, slot % k),
        num_experts);
  }

  [[nodiscard]] TOKENYARD_INLINE int64_t count_tiles(int accumulators) const {
    return ceil_div(out.cols, tile(accumulators, 0).size);
  }
  [[nodiscard]] TOKENYARD_INLINE GatedTile tile(int accumulators, int64_t index) const {
    const int size = is_gated() ? accumulators / 2 : accumulators;
    return {activation.layout, static_cast<int32_t>(out.cols), static_cast<int32_t>(index * size),
            size};
  }
};

}  // namespace tokenyard::detail
