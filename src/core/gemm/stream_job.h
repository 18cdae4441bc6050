// Checked arguments of one of decode's two matrix products.
#pragma once

#include <cstdint>

#include "core/experts/lora_jobs.h"
#include "core/gemm/linear.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

constexpr int kGroupSlots = 8;
/// The groups of an expert that share one pass over packed weights, where slots are many.
constexpr int kTeamGroups = 4;
/// The same, in Hopper's own kernel.
constexpr int kWideTeamGroups = 8;
/// The outputs that one of its blocks takes at a time.
constexpr int kWideTeamOutputs = 256;
/// That kernel reorders each stretch of this many inputs, so their rows are padded to a multiple.
constexpr int kReorderedInputs = 128;

/// Slots with one expert.
struct Group {
  int32_t expert;              // -1 in a spare entry
  int32_t slots[kGroupSlots];  // then -1

  TOKENYARD_INLINE static Group spare() { return {-1, {-1, -1, -1, -1, -1, -1, -1, -1}}; }
};

TOKENYARD_INLINE int64_t most_groups(int64_t num_slots, int64_t num_experts, int64_t team) {
  const int64_t firsts = lesser(num_slots, num_experts);
  return team * (firsts + (num_slots - firsts) / (team * kGroupSlots));
}

/// Only wide teams have this.
struct WideTeamScratch {
  /// The first product's inputs in the kernel's order. Its results are in that order too.
  Matrix reordered;
  uint32_t* claimed = nullptr;   // for each product, how much of its work blocks have taken
  uint32_t* finished = nullptr;  // for each team, the columns that the first product has written
};

/// For each slot that has an expert, out[slot] = linear(in[slot / slots_per_row]). The first of
/// the two jobs activates that, and the second multiplies it by the slot's routing weight.
struct StreamJob {
  ConstMatrix in;
  int32_t slots_per_row;
  ConstMatrix ids;
  int32_t num_experts;
  Linear linear;
  Activation activation;  // ungated in the second
  ConstMatrix weights;
  Matrix out;
  /// The first product gives each slot its own number in `rows`, or -1 if it is skipped, and may
  /// leave groups for the second.
  bool is_first;
  int32_t* rows;
  Group* groups;
  /// Each expert's groups start at a multiple of this: 1, kTeamGroups or kWideTeamGroups.
  int32_t team;
  int32_t* counts;  // [E] of scratch
  WideTeamScratch wide;
  /// Of rank 0 if there is none. `low` is scratch for each slot's scale * input a'.
  LoRA lora;
  float* low;

  [[nodiscard]] TOKENYARD_INLINE bool has_lora() const { return lora.a.rows > 0; }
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
};

/// A run of result columns, and the outputs of the weight that they need: `size` of them, which
/// make two runs of `size / 2` if the layout is halves, and otherwise one.
struct OutputRun {
  int size;
  int width;      // result columns
  int64_t first;  // the first of them
  int64_t total;  // result columns in all
  Activation::Layout layout;

  TOKENYARD_INLINE OutputRun(const StreamJob& job, int outputs, int64_t index)
      : size(outputs),
        width(job.is_gated() ? outputs / 2 : outputs),
        first(index * width),
        total(job.out.cols),
        layout(job.activation.layout) {}

  TOKENYARD_INLINE static int64_t count(const StreamJob& job, int outputs) {
    return ceil_div(job.out.cols, job.is_gated() ? outputs / 2 : outputs);
  }

  /// The weight's output at a place in the tile, or -1 beyond its end.
  [[nodiscard]] TOKENYARD_INLINE int64_t output(int place) const {
    if (layout == Activation::Layout::kInterleaved)
      return first + place / 2 < total ? 2 * first + place : -1;
    const bool is_up = place >= width;
    const int64_t col = first + place - (is_up ? width : 0);
    return col < total ? col + (is_up ? total : 0) : -1;
  }

  [[nodiscard]] TOKENYARD_INLINE int gate_place(int col) const {
    return layout == Activation::Layout::kInterleaved ? 2 * col : col;
  }
  [[nodiscard]] TOKENYARD_INLINE int up_place(int col) const {
    return layout == Activation::Layout::kInterleaved ? 2 * col + 1 : col + size - width;
  }
};

}  // namespace tokenyard::detail
