// A plan says which row of the expert-sorted buffer each (token, choice) slot gets, and back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard {

/// An expert gives rows to its slots in this order, which decides the ones that a capacity drops.
enum class Priority : uint8_t {
  kToken,   ///< by token, then choice
  kChoice,  ///< by choice, then token
};

struct PlanOptions {
  /// The most rows an expert keeps. With a capacity, every segment has the same length.
  std::optional<int64_t> capacity = std::nullopt;
  Priority priority = Priority::kToken;
  /// Each expert's segment is padded at its end to a multiple of this.
  int64_t align = 1;
  /// These are [T, k] floats. Under a capacity, each expert keeps its slots with the highest of
  /// these (ties to the earlier slot, NaN last), and lays them out in token order. `priority` must
  /// stay kToken.
  std::optional<ConstMatrix> priorities = std::nullopt;
};

/// These are views of the caller's memory. Slot `token * k + choice` is one choice of one token.
/// dispatch and combine read only `rows` and `sources`.
struct Plan {
  int64_t num_tokens = 0;
  int64_t k = 0;
  std::span<int32_t> rows = {};     ///< [T * k] each slot's row, -1 if skipped or dropped
  std::span<int32_t> sources = {};  ///< [R] each row's slot, -1 for padding
  std::span<int32_t> counts = {};   ///< [E] rows kept
  std::span<int32_t> offsets = {};  ///< [E + 1] where each segment starts
  std::span<int32_t> demand = {};   ///< [E] slots that asked for the expert, before capacity
};

/// This is r, the length of the expert-sorted buffer. It depends on shapes alone.
int64_t plan_num_rows(int64_t num_tokens, int64_t k, int64_t num_experts,
                      const PlanOptions& options = {});

/// This is the scratch that `plan` needs for these shapes on this device.
size_t plan_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k, int64_t num_experts,
                          const PlanOptions& options = {});

/// This fills all five arrays of `out` from `expert_ids` [T, k], int32 or int64. An id outside [0,
/// num_experts) is skipped. The result is the same on every device and every run.
void plan(const Device& device, ConstMatrix expert_ids, int64_t num_experts, const Plan& out,
          Scratch scratch, const PlanOptions& options = {});

/// This is r for `plan_from_mask`, which needs exactly one of `num_rows` and a capacity.
int64_t plan_from_mask_num_rows(int64_t num_tokens, int64_t num_experts,
                                std::optional<int64_t> num_rows, const PlanOptions& options = {});

/// This is the scratch that `plan_from_mask` needs for these shapes on this device.
size_t plan_from_mask_scratch_bytes(const Device& device, int64_t num_tokens, int64_t num_experts,
                                    const PlanOptions& options = {});

/// This makes a plan with k = E, in which token t goes to expert e where `mask` [T, E], of any
/// dtype, is nonzero. Without a capacity, R is the size of `out.sources`, and slots beyond it are
/// dropped.
void plan_from_mask(const Device& device, ConstMatrix mask, const Plan& out, Scratch scratch,
                    const PlanOptions& options = {});

}  // namespace tokenyard
