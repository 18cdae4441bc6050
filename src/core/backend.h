// Each back end provides these functions, whose first argument is its device.
// The core has checked every job. Only plans, schedules, activations and index work may be empty.
#pragma once

#include <memory>

#include "core/arena.h"
#include "core/cache/jobs.h"
#include "core/cache/link.h"
#include "core/choice/kernel.h"
#include "core/compat/jobs.h"
#include "core/experts/jobs.h"
#include "core/formats/jobs.h"
#include "core/gemm/job.h"
#include "core/gemm/stream_job.h"
#include "core/move/jobs.h"
#include "core/route/job.h"
#include "core/route/losses.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::backend {

#define TOKENYARD_BACKEND(Result, name, ...) \
  Result name(const Cpu&, __VA_ARGS__);      \
  Result name(const Cuda&, __VA_ARGS__)

TOKENYARD_BACKEND(size_t, plan_bytes, int32_t num_slots, int32_t num_experts);
TOKENYARD_BACKEND(void, plan, const PlanJob& job, Arena arena);
TOKENYARD_BACKEND(size_t, mask_plan_bytes, int32_t num_tokens, int32_t num_experts);
/// `job.experts.ids` is the mask, which has tokens.
TOKENYARD_BACKEND(void, mask_plan, const PlanJob& job, Arena arena);
TOKENYARD_BACKEND(size_t, keep_bytes, int32_t num_slots);
TOKENYARD_BACKEND(void, keep_best, const KeepJob& job, Arena arena);

TOKENYARD_BACKEND(void, route, const RouteJob& job);
TOKENYARD_BACKEND(void, route_backward, const RouteBackwardJob& job);
TOKENYARD_BACKEND(void, router_losses, const RouterLossesJob& job);
TOKENYARD_BACKEND(void, router_losses_backward, const RouterLossesBackwardJob& job);

TOKENYARD_BACKEND(void, spread, const SpreadJob& job);
TOKENYARD_BACKEND(void, spread_fp8, const SpreadFp8Job& job);
TOKENYARD_BACKEND(void, reduce, const ReduceJob& job, const RowMap& row_map);
TOKENYARD_BACKEND(size_t, scatter_bytes, int32_t num_rows, int32_t num_tokens);
TOKENYARD_BACKEND(void, scatter, const ReduceJob& job, const IdSequence& tokens, Arena arena);

TOKENYARD_BACKEND(void, activate, const ActivateJob& job);
TOKENYARD_BACKEND(void, activate_backward, const ActivateJob& job);
TOKENYARD_BACKEND(void, zero_empty_experts, const int32_t* offsets, const Matrix& per_expert);

TOKENYARD_BACKEND(void, schedule, const ScheduleJob& job);
TOKENYARD_BACKEND(void, gemm, const GemmJob& job, Kernel kernel);
TOKENYARD_BACKEND(void, segment_sums, const SegmentSumsJob& job);
TOKENYARD_BACKEND(void, routing_gradient, const RoutingGradientJob& job);
TOKENYARD_BACKEND(void, copy_factor, const CopyFactorJob& job);
TOKENYARD_BACKEND(void, zero_padding, const RowMap& row_map, const Matrix& rows);
TOKENYARD_BACKEND(void, stream, const StreamJob& job, Kernel kernel);

TOKENYARD_BACKEND(void, quantize, const QuantizeJob& job);
TOKENYARD_BACKEND(void, dequantize, const DequantizeJob& job);
void pad(const Cuda& device, const PadJob& job);

std::unique_ptr<Link> open_link(const Cpu&);
std::unique_ptr<Link> open_link(const Cuda&);
TOKENYARD_BACKEND(void, place, const PlaceJob& job);
TOKENYARD_BACKEND(void, fetch, const FetchJob& job);

TOKENYARD_BACKEND(size_t, cumsum_bytes, int64_t rows, int64_t cols);
TOKENYARD_BACKEND(void, cumsum, const CumsumJob& job, Arena arena);
TOKENYARD_BACKEND(void, plan_from_destinations, const DestinationsJob& job);
TOKENYARD_BACKEND(void, plan_from_chunks, const ChunksJob& job);
TOKENYARD_BACKEND(void, pick_scores, const ScoresJob& job);
TOKENYARD_BACKEND(void, place_scores, const ScoresJob& job);

}  // namespace tokenyard::detail::backend
