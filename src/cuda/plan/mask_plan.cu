// This makes a plan from a mask. A thread takes one expert's column of a run of 32 tokens, as a
// word of bits. A slot's rank is the count in the runs above, plus the bits below its own.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/id_tile.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kRun = 32;

/// Both are [runs, E].
struct Runs {
  int64_t size;
  int32_t* bits;
  int32_t* counts;
};

struct Layout {
  int64_t num_runs;
  Runs runs;
  ColumnSums sums;

  Layout(Arena& arena, int64_t num_tokens, int64_t num_experts)
      : num_runs(ceil_div(num_tokens, kRun)),
        runs{num_runs * num_experts, arena.take<int32_t>(num_runs * num_experts),
             arena.take<int32_t>(num_runs * num_experts)},
        sums(arena, num_runs, num_experts) {}
};

__global__ void __launch_bounds__(kIndexThreads) pack_kernel(PlanJob job, Runs runs) {
  const ConstMatrix& mask = job.experts.ids;
  const int64_t index = grid_index();
  await_inputs();
  if (index < runs.size) {
    const int64_t first = index / mask.cols * kRun;
    const int64_t expert = index % mask.cols;
    uint32_t bits = 0;
    visit_mask(mask, [&](auto is_set) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        bits |=
            (is_set(lesser(first + i, mask.rows - 1), expert) && first + i < mask.rows ? 1U : 0U)
            << i;
    });
    runs.bits[index] = static_cast<int32_t>(bits);
    runs.counts[index] = __popc(bits);
  }
  fill_blank(job.sources, job.num_rows);
}

__global__ void __launch_bounds__(kTileThreads)
    record_totals_kernel(PlanJob job, const int32_t* totals) {
  await_inputs();
  lay_out_bins(
      job.experts.limit, [&](int expert) { return job.segment_size(totals[expert]); },
      [&](int expert, int32_t offset) { job.record_expert(expert, offset, totals[expert]); });
}

__global__ void __launch_bounds__(kIndexThreads) assign_runs_kernel(PlanJob job, Runs runs) {
  const ConstMatrix& mask = job.experts.ids;
  const int64_t index = grid_index();
  const int64_t first = index / mask.cols * kRun;
  const int64_t expert = index % mask.cols;
  await_inputs();
  if (index >= runs.size) return;
  const auto bits = static_cast<uint32_t>(runs.bits[index]);
  const int32_t offset = job.offsets[expert];
  int32_t rank = runs.counts[index] - __popc(bits);
  for (int i = 0; i < kRun && first + i < mask.rows; ++i) {
    const auto slot = static_cast<int32_t>((first + i) * mask.cols + expert);
    const bool is_set = (bits >> i & 1) != 0;
    job.assign_row(slot, offset, is_set ? rank++ : INT32_MAX);
  }
}

}  // namespace
}  // namespace cuda

size_t backend::mask_plan_bytes(const Cuda&, int32_t num_tokens, int32_t num_experts) {
  return layout_bytes<cuda::Layout>(num_tokens, num_experts);
}

void backend::mask_plan(const Cuda& device, const PlanJob& job, Arena arena) {
  using namespace cuda;
  const int32_t num_experts = job.experts.limit;
  const Layout layout(arena, job.experts.ids.rows, num_experts);
  const Runs& runs = layout.runs;
  const int64_t blocks = ceil_div(runs.size, kIndexThreads);
  const Matrix counts(runs.counts, DType::kInt32, layout.num_runs, num_experts);
  launch<pack_kernel>(device, greater(blocks, ceil_div(job.num_rows, kBlankPerBlock)),
                      kIndexThreads, job, runs);
  layout.sums.run(device, {counts, counts, 0});
  launch<record_totals_kernel>(device, 1, kTileThreads, job,
                               row_of<int32_t>(counts, counts.rows - 1));
  launch<assign_runs_kernel>(device, blocks, kIndexThreads, job, runs);
}

}  // namespace tokenyard::detail
