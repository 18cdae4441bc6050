#include <algorithm>

#include "core/backend.h"
#include "cpu/plan/counting_sort.h"

namespace tokenyard::detail {

size_t backend::plan_bytes(const Cpu&, int32_t num_slots, int32_t num_experts) {
  return layout_bytes<cpu::CountingSort>(num_slots, num_experts);
}

void backend::plan(const Cpu& device, const PlanJob& job, Arena arena) {
  const cpu::CountingSort sort(arena, job.experts.size(), job.experts.limit);
  int32_t offset = 0;
  sort.count(device, job.experts, [&](int32_t expert, int32_t asked) {
    job.record_expert(expert, offset, asked);
    offset += job.segment_size(asked);
  });
  std::fill_n(job.sources, job.num_rows, -1);
  sort.rank(device, job.experts, [&](int32_t slot, int32_t expert, int32_t rank) {
    if (expert < job.experts.limit) {
      job.assign_row(slot, job.offsets[expert], rank);
    } else {
      job.rows[slot] = -1;
    }
  });
}

}  // namespace tokenyard::detail
