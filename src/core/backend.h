// What a back end provides: one overload of each function, chosen by its first argument.
// The core has checked every job. It sends no spread, reduce, scatter or cumsum without output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/jobs.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::backend {

size_t plan_bytes(const Cpu&, int32_t num_slots, int32_t num_experts);
size_t plan_bytes(const Cuda&, int32_t num_slots, int32_t num_experts);
void plan(const Cpu&, const PlanJob& job, Arena arena);
void plan(const Cuda&, const PlanJob& job, Arena arena);

void spread(const Cpu&, const SpreadJob& job);
void spread(const Cuda&, const SpreadJob& job);

void reduce(const Cpu&, const ReduceJob& job, const Routes& routes);
void reduce(const Cuda&, const ReduceJob& job, const Routes& routes);

size_t scatter_bytes(const Cpu&, int32_t num_rows, int32_t num_tokens);
size_t scatter_bytes(const Cuda&, int32_t num_rows, int32_t num_tokens);
void scatter(const Cpu&, const ReduceJob& job, const IdSequence& tokens, Arena arena);
void scatter(const Cuda&, const ReduceJob& job, const IdSequence& tokens, Arena arena);

size_t cumsum_bytes(const Cpu&, int64_t rows, int64_t cols);
size_t cumsum_bytes(const Cuda&, int64_t rows, int64_t cols);
void cumsum(const Cpu&, const CumsumJob& job, Arena arena);
void cumsum(const Cuda&, const CumsumJob& job, Arena arena);

void plan_from_seats(const Cpu&, const SeatsJob& job);
void plan_from_seats(const Cuda&, const SeatsJob& job);
void pick_scores(const Cpu&, const ScoresJob& job);
void pick_scores(const Cuda&, const ScoresJob& job);
void place_scores(const Cpu&, const ScoresJob& job);
void place_scores(const Cuda&, const ScoresJob& job);

}  // namespace tokenyard::detail::backend
