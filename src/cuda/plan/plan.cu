// A plan is a stable counting sort of the slots by expert, in one of three forms.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/counted_tile.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// This gives a tile's slots their rows, given each one's rank in its expert. `segments` is a
/// shared array that comes with each expert's demand and ends up with its offset. Block 0 records
/// the experts.
__device__ void assign_tile(const PlanJob& job, const IdTile& tile, int32_t* segments,
                            const int32_t (&experts)[kTileRounds],
                            const int32_t (&ranks)[kTileRounds]) {
  lay_out_bins(
      job.experts.limit, [&](int expert) { return job.segment_size(segments[expert]); },
      [&](int expert, int32_t offset) {
        if (blockIdx.x == 0) job.record_expert(expert, offset, segments[expert]);
        segments[expert] = offset;
      });
#pragma unroll
  for (int r = 0; r < kTileRounds; ++r) {
    if (!tile.has(r)) continue;
    const int32_t slot = job.experts.slot(tile.position(r));
    if (experts[r] < job.experts.limit) {
      job.assign_row(slot, segments[experts[r]], ranks[r]);
    } else {
      job.rows[slot] = -1;
    }
  }
}

/// This makes a whole plan in one block.
__global__ void __launch_bounds__(kTileThreads) one_tile_kernel(PlanJob job) {
  __shared__ TileRanker::Storage storage;
  __shared__ int32_t segments[kMaxBins];
  const TileRanker ranker(storage, job.experts.limit + 1);
  const IdTile tile(job.experts.size(), kTileSize);
  await_inputs();
  int32_t experts[kTileRounds];
  int32_t ranks[kTileRounds];
  tile.load_keys(job.experts, experts);
  fill_blank(job.sources, job.num_rows);
  ranker.rank(tile, experts, ranks, [&](int bin, int32_t total) { segments[bin] = total; });
  assign_tile(job, tile, segments, experts, ranks);
}

/// This finishes a plan whose experts were counted as one digit. A block takes a tile.
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerSm)
    assign_counted_kernel(PlanJob job, DigitCount::Result counted) {
  __shared__ int32_t segments[kMaxBins];
  const IdTile tile(job.experts.size(), counted.tile_size);
  await_inputs();
  const CountedTile own(tile, counted, segments);
  assign_tile(job, tile, segments, own.bins, own.ranks);
}

/// A thread records one expert of a sorted sequence. Without `starts` there are no slots. Only
/// aligned segments make a block add up all the experts before its own.
__global__ void __launch_bounds__(kIndexThreads) record_kernel(PlanJob job, const int32_t* starts) {
  using Scan = BlockScan<kIndexThreads>;
  __shared__ Scan::Storage storage[2];
  const auto asked = [&](int e) { return starts != nullptr ? starts[e + 1] - starts[e] : 0; };
  const auto expert = static_cast<int32_t>(grid_index());
  const int32_t first = expert - static_cast<int32_t>(threadIdx.x);
  await_inputs();
  uint32_t offset = 0;
  if (job.capacity >= 0 || starts == nullptr) {
    offset = first * job.segment_size(0);
  } else if (job.align == 1) {
    offset = starts[first];
  } else {
#pragma unroll 8
    for (int32_t e = expert - first; e < first; e += kIndexThreads)
      offset += job.segment_size(asked(e));
    offset = Scan::run(storage[0], offset, 0).total;
  }
  const bool exists = expert < job.experts.limit;
  offset += Scan::run(storage[1], exists ? job.segment_size(asked(expert)) : 0, 0).before;
  if (exists) job.record_expert(expert, static_cast<int32_t>(offset), asked(expert));
}

/// A thread gives one slot of a sorted sequence its row.
__global__ void __launch_bounds__(kIndexThreads) assign_sorted_kernel(PlanJob job, Sorted sorted) {
  const int64_t position = grid_index();
  await_inputs();
  if (position >= job.experts.size()) return;
  const auto [expert, slot] = sorted.entries[position];
  if (expert < job.experts.limit) {
    job.assign_row(slot, job.offsets[expert],
                   static_cast<int32_t>(position) - sorted.starts[expert]);
  } else {
    job.rows[slot] = -1;
  }
}

bool is_one_digit(int32_t num_experts) { return num_experts < kMaxBins; }

}  // namespace
}  // namespace cuda

size_t backend::plan_bytes(const Cuda&, int32_t num_slots, int32_t num_experts) {
  if (num_slots == 0) return 0;
  return cuda::is_one_digit(num_experts)
             ? layout_bytes<cuda::DigitCount>(num_slots, num_experts + 1)
             : layout_bytes<cuda::RadixSort>(num_slots, num_experts);
}

void backend::plan(const Cuda& device, const PlanJob& job, Arena arena) {
  using namespace cuda;
  const int32_t num_slots = job.experts.size();
  const int32_t num_experts = job.experts.limit;
  const Blank sources{job.sources, job.num_rows};
  const int64_t expert_blocks = ceil_div(num_experts, kIndexThreads);
  if (num_slots == 0) {
    launch_blank(device, sources);
    launch<record_kernel>(device, expert_blocks, kIndexThreads, job,
                          static_cast<const int32_t*>(nullptr));
  } else if (!is_one_digit(num_experts)) {
    const Sorted sorted =
        RadixSort(arena, num_slots, num_experts).run(device, job.experts, sources);
    launch<record_kernel>(device, expert_blocks, kIndexThreads, job, sorted.starts);
    launch<assign_sorted_kernel>(device, ceil_div(num_slots, kIndexThreads), kIndexThreads, job,
                                 sorted);
  } else if (num_slots <= kTileSize && job.num_rows <= kOneTileMaxRows) {
    launch<one_tile_kernel>(device, 1, kTileThreads, job);
  } else {
    const DigitCount::Result counted =
        DigitCount(arena, num_slots, num_experts + 1).run(device, job.experts, 0, ~0, sources);
    launch<assign_counted_kernel>(device, counted.tiles, kTileThreads, job, counted);
  }
}

}  // namespace tokenyard::detail
