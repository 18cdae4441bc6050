// This is the dense kernel's shared memory, and TMA's view of its matrices.
//
// A stage has two boxes of A, one for each consumer warpgroup, and four of B, which they share.
#pragma once

#include "cuda/gemm/sm90/maps.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

/// The widest tile whose accumulators fit in registers reads the least for each product.
constexpr int kTileN = 4 * kBox;
constexpr int kBytesOfA = 2 * kBoxBytes;
constexpr int kBytesOfB = 4 * kBoxBytes;
/// A warp has this many rows of each box of results.
constexpr int kSubtileRows = 16;
static_assert(kTileRows == 2 * kBox && 2 * kDotColumns == kBox);

/// A warpgroup's 64 rows of a tile leave this many values to each lane.
using Accumulators = float[kTileN / 2];

/// In an FP8 product, a stage has a scale for each box of B and each row of A.
struct StageScales {
  float4 boxes;
  float rows[kTileRows];
};

struct Shared {
  /// Blocks go in clusters of two, which read a third less from L2.
  static constexpr int kCluster = 2;
  static constexpr int kStages = 4;
  static constexpr int kStageBytes = kBytesOfA + kBytesOfB;

  char stages[kStages][kStageBytes];
  /// Each consumer warpgroup's results leave through two boxes.
  char store_buffers[2][2][kBoxBytes];
  StageScales scales[kStages];
  RingStorage<kStages> ring;
  /// These are the pairs of tiles that the cluster has claimed. The warp that claims them is never
  /// more than a ring of stages ahead of any that reads them.
  uint64_t has_claim[2 * kStages];
  uint32_t claims[2 * kStages];
};
constexpr int kCluster = Shared::kCluster;

/// It starts on a multiple of 1,024 bytes, as the swizzle needs, because the kernel has no other.
__device__ __forceinline__ Shared& shared() { return *shared_memory<Shared>(); }

using State = PipelineState<Shared>;
__device__ __forceinline__ SharedAddress a_of(const State& state) { return state.data(); }
__device__ __forceinline__ SharedAddress b_of(const State& state) {
  return state.data() + kBytesOfA;
}

__device__ __forceinline__ SharedAddress scales_of(const State& state) {
  return state.base + offsetof(Shared, scales) + state.stage() * sizeof(StageScales);
}

struct Launch {
  GemmJob job;
  TileOrder order;
};

/// A part of a map is an expert, or a half of the pre-activation.
struct Maps {
  CUtensorMap rows;
  CUtensorMap b;  // This is the weight, or `right`.
  CUtensorMap low_rows;
  CUtensorMap low_b;
  CUtensorMap out;
  CUtensorMap pre;
  CUtensorMap grad_pre;
  CUtensorMap rounded_out;
};

/// Halves are two parts, so that a box stops at the end of either.
inline CUtensorMap map_like_pre(const GemmJob& job, ConstMatrix matrix, BoxShape box) {
  if (job.activation.layout != Activation::Layout::kHalves) return map_of(matrix, box);
  matrix.cols /= 2;
  return map_of(matrix, box, 2, matrix.cols);
}

/// This finds one of the two boxes of such a map that lie behind a box of the activation.
__device__ __forceinline__ Coordinates pre_box(const GemmJob& job, int32_t col, int32_t row,
                                               int box) {
  const bool has_parts = job.activation.layout == Activation::Layout::kHalves;
  const GatedTile pre{job.activation.layout, job.width(), col, kBox};
  return {pre.output(has_parts ? 0 : box * kBox), row, has_parts ? box : 0};
}

inline Maps maps_of(const GemmJob& job) {
  const int32_t experts = job.schedule.num_experts;
  if (job.epilogue == Epilogue::kWeightGradient)
    return {.b = map_of(job.right), .out = map_of(job.out, {}, experts, job.out_stride)};
  constexpr BoxShape kSubtile{kSubtileRows};
  const bool reads_pre = job.epilogue == Epilogue::kActivateBackward;
  return {.rows = map_of(job.epilogue == Epilogue::kLinear ? job.rows : ConstMatrix()),
          .b = map_of(job.linear.weight, {}, job.linear.entries.count(experts),
                      job.linear.expert_stride),
          .low_rows = map_of(job.low_rows),
          .low_b = map_of(job.low_linear.weight, {}, experts, job.low_linear.expert_stride),
          .out = map_of(job.out, kSubtile),
          .pre = map_like_pre(job, job.pre, reads_pre ? BoxShape{} : kSubtile),
          .grad_pre = map_like_pre(job, job.grad_pre, kSubtile),
          .rounded_out = map_of(job.rounded_out.codes, kSubtile)};
}

}  // namespace tokenyard::detail::cuda::sm90::dense
