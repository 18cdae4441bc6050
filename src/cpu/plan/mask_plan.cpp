// This makes a plan from a mask on the host. Threads count chunks of tokens, and then assign rows.
#include <algorithm>

#include "core/backend.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {

size_t backend::mask_plan_bytes(const Cpu&, int32_t num_tokens, int32_t num_experts) {
  return layout_bytes<cpu::ChunkCounts>(num_tokens, num_experts);
}

void backend::mask_plan(const Cpu& device, const PlanJob& job, Arena arena) {
  const int32_t num_experts = job.experts.limit;
  const cpu::ChunkCounts layout(arena, job.experts.ids.rows, num_experts);
  // This calls visit(token, counts, is_set) for each token, with its chunk's counts.
  const auto for_each_token = [&](auto visit) {
    cpu::for_each(device, layout.chunks.count, cpu::kElementsPerTask, [&](int64_t chunk) {
      visit_mask(job.experts.ids, [&](auto is_set) {
        for (int64_t token = layout.chunks.begin(chunk); token < layout.chunks.end(chunk); ++token)
          visit(token, layout.counts + chunk * num_experts, is_set);
      });
    });
  };
  std::fill_n(layout.counts, layout.chunks.count * num_experts, 0);
  for_each_token([num_experts](int64_t token, int32_t* counts, auto is_set) {
    for (int32_t expert = 0; expert < num_experts; ++expert)
      counts[expert] += is_set(token, expert) ? 1 : 0;
  });
  int32_t offset = 0;
  for (int32_t expert = 0; expert < num_experts; ++expert) {
    const int32_t asked = layout.chunks.accumulate(layout.counts + expert, num_experts, 0);
    job.record_expert(expert, offset, asked);
    offset += job.segment_size(asked);
  }
  std::fill_n(job.sources, job.num_rows, -1);
  for_each_token([&](int64_t token, int32_t* ranks, auto is_set) {
    const auto first = static_cast<int32_t>(token * num_experts);
    std::fill_n(job.rows + first, num_experts, -1);
    for (int32_t expert = 0; expert < num_experts; ++expert) {
      if (is_set(token, expert))
        job.assign_row(first + expert, job.offsets[expert], ranks[expert]++);
    }
  });
}

}  // namespace tokenyard::detail
