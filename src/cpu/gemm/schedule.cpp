#include <algorithm>
#include <span>

#include "core/backend.h"
#include "core/check.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {

void backend::schedule(const Cpu& device, const ScheduleJob& job) {
  const Schedule& out = job.out;
  const std::span offsets(job.offsets, out.num_experts + 1);
  if (offsets.front() != 0 || !std::ranges::is_sorted(offsets) || offsets.back() > out.num_rows) {
    Check(job.by_token ? "expert_mlp" : "grouped_linear")
        .fail("plan.offsets must rise from 0 to at most the ", out.num_rows, " rows");
  }
  int32_t tiles = 0;
  for (int32_t expert = 0; expert < out.num_experts; ++expert) {
    Segment segment{expert, offsets[expert], offsets[expert + 1], tiles};
    while (segment.end > segment.begin && job.row_map.sources[segment.end - 1] < 0) --segment.end;
    job.record_segment(segment);
    tiles += segment.tiles();
  }
  *out.num_tiles = tiles;
  if (job.sorts) {
    std::partial_sort_copy(
        out.segments, out.segments + out.num_experts, out.longest_first,
        out.longest_first + out.num_experts,
        [](const Segment& a, const Segment& b) { return a.end - a.begin > b.end - b.begin; });
  }
  cpu::for_each(device, out.num_rows, 8, [&](int64_t row) {
    job.record_row(static_cast<int32_t>(row), [&](int32_t token, int32_t choice) {
      return cpu::float_at<double>(job.weights, token, choice);
    });
  });
}

}  // namespace tokenyard::detail
