// A StreamJob is one of the two products of a streamed layer.
#pragma once

#include "core/experts/jobs.h"
#include "core/gemm/gates.h"
#include "core/gemm/linear.h"

namespace tokenyard::detail {

constexpr int kGroupSlots = 8;
/// Where slots are many, a team of so many groups shares one pass over packed weights.
constexpr int kTeamGroups = 4;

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
  /// Each expert's groups start at a multiple of this: 1 or kTeamGroups.
  int32_t team;
  int32_t* counts;  // This is scratch for each expert.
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
