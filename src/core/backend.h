// What a back end provides: one overload of each function, chosen by its first argument.
// The core has checked every job. Only plans, schedules, activations and index work may be empty.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/arena.h"
#include "core/compat/jobs.h"
#include "core/experts/activate_job.h"
#include "core/experts/lora_jobs.h"
#include "core/experts/unpacking.h"
#include "core/formats/packed.h"
#include "core/gemm/job.h"
#include "core/gemm/stream_job.h"
#include "core/move/fp8_job.h"
#include "core/move/jobs.h"
#include "core/route/job.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::backend {

size_t plan_bytes(const Cpu&, int32_t num_slots, int32_t num_experts);
size_t plan_bytes(const Cuda&, int32_t num_slots, int32_t num_experts);
void plan(const Cpu&, const PlanJob& job, Arena arena);
void plan(const Cuda&, const PlanJob& job, Arena arena);

size_t mask_plan_bytes(const Cpu&, int32_t num_tokens, int32_t num_experts);
size_t mask_plan_bytes(const Cuda&, int32_t num_tokens, int32_t num_experts);
/// `job.experts.ids` is the mask, which has tokens.
void mask_plan(const Cpu&, const PlanJob& job, Arena arena);
void mask_plan(const Cuda&, const PlanJob& job, Arena arena);

size_t keep_bytes(const Cpu&, int32_t num_slots);
size_t keep_bytes(const Cuda&, int32_t num_slots);
void keep_best(const Cpu&, const KeepJob& job, Arena arena);
void keep_best(const Cuda&, const KeepJob& job, Arena arena);

void route(const Cpu&, const RouteJob& job);
void route(const Cuda&, const RouteJob& job);
void route_backward(const Cpu&, const RouteBackwardJob& job);
void route_backward(const Cuda&, const RouteBackwardJob& job);

void spread(const Cpu&, const SpreadJob& job);
void spread(const Cuda&, const SpreadJob& job);

void spread_fp8(const Cpu&, const SpreadFp8Job& job);
void spread_fp8(const Cuda&, const SpreadFp8Job& job);

void reduce(const Cpu&, const ReduceJob& job, const Routes& routes);
void reduce(const Cuda&, const ReduceJob& job, const Routes& routes);

size_t scatter_bytes(const Cpu&, int32_t num_rows, int32_t num_tokens);
size_t scatter_bytes(const Cuda&, int32_t num_rows, int32_t num_tokens);
void scatter(const Cpu&, const ReduceJob& job, const IdSequence& tokens, Arena arena);
void scatter(const Cuda&, const ReduceJob& job, const IdSequence& tokens, Arena arena);

void activate(const Cpu&, const ActivateJob& job);
void activate(const Cuda&, const ActivateJob& job);
void activate_backward(const Cpu&, const ActivateJob& job);
void activate_backward(const Cuda&, const ActivateJob& job);
void zero_empty_experts(const Cpu&, const int32_t* offsets, const Matrix& per_expert);
void zero_empty_experts(const Cuda&, const int32_t* offsets, const Matrix& per_expert);

void schedule(const Cpu&, const ScheduleJob& job);
void schedule(const Cuda&, const ScheduleJob& job);
void gemm(const Cpu&, const GemmJob& job);
void gemm(const Cuda&, const GemmJob& job);
void segment_sums(const Cpu&, const SegmentSumsJob& job);
void segment_sums(const Cuda&, const SegmentSumsJob& job);
void routing_gradient(const Cpu&, const RoutingGradientJob& job);
void routing_gradient(const Cuda&, const RoutingGradientJob& job);
void copy_factor(const Cpu&, const CopyFactorJob& job);
void copy_factor(const Cuda&, const CopyFactorJob& job);
void zero_padding(const Cpu&, const Routes& routes, const Matrix& rows);
void zero_padding(const Cuda&, const Routes& routes, const Matrix& rows);

void stream(const Cpu&, const StreamJob& job);
void stream(const Cuda&, const StreamJob& job);

void quantize(const Cpu&, const QuantizeJob& job);
void quantize(const Cuda&, const QuantizeJob& job);
void dequantize(const Cpu&, const Packed& packed, const Matrix& out);
void dequantize(const Cuda&, const Packed& packed, const Matrix& out);
/// The CPU has no need of it: its GEMM decodes a weight once for many rows.
void unpack(const Cuda&, const UnpackJob& job);

size_t cumsum_bytes(const Cpu&, int64_t rows, int64_t cols);
size_t cumsum_bytes(const Cuda&, int64_t rows, int64_t cols);
void cumsum(const Cpu&, const CumsumJob& job, Arena arena);
void cumsum(const Cuda&, const CumsumJob& job, Arena arena);

void plan_from_seats(const Cpu&, const SeatsJob& job);
void plan_from_seats(const Cuda&, const SeatsJob& job);
void plan_from_chunks(const Cpu&, const ChunksJob& job);
void plan_from_chunks(const Cuda&, const ChunksJob& job);
void pick_scores(const Cpu&, const ScoresJob& job);
void pick_scores(const Cuda&, const ScoresJob& job);
void place_scores(const Cpu&, const ScoresJob& job);
void place_scores(const Cuda&, const ScoresJob& job);

}  // namespace tokenyard::detail::backend
