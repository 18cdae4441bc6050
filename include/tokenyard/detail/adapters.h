// The Python drop-ins need this index work. It is private, and may change in any release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard::detail {

/// This fills out.rows and out.sources from rows that the caller chose. `mask` and `dest_idx` are
/// [k, T]; a slot is skipped where its mask is 0 or its row lies outside out.sources.
void plan_from_destinations(const Device& device, std::optional<ConstMatrix> mask,
                            ConstMatrix dest_idx, const Plan& out);

/// This fills a plan with k = 1 and R = T that cuts the tokens into chunks of `sizes` [C, 1], and
/// puts chunk order[i] in place i. If they disagree with T or each other, some rows become padding.
void plan_from_chunks(const Device& device, ConstMatrix sizes, ConstMatrix order, const Plan& out);

/// This writes weights[t, j] = scores[t, plan.rows[t, j] / capacity], or 0 where that is no expert.
void pick_scores(const Device& device, ConstMatrix scores, const Plan& plan, int64_t capacity,
                 Matrix weights);

/// This is the adjoint of `pick_scores`: scores[t, e] sums the weights of t's slots in expert e.
void place_scores(const Device& device, ConstMatrix weights, const Plan& plan, int64_t capacity,
                  Matrix scores);

size_t cumsum_scratch_bytes(const Device& device, int64_t rows, int64_t cols);

/// This writes out = the running sum down each column of the int32 `mask`, minus one.
void cumsum_sub_one(const Device& device, ConstMatrix mask, Matrix out, Scratch scratch);

}  // namespace tokenyard::detail
