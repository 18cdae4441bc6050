#include <algorithm>
#include <vector>

#include "core/backend.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {

// One thread does it all, so that a row that two slots claim always goes to the later one.
void backend::plan_from_destinations(const Cpu&, const DestinationsJob& job) {
  std::fill_n(job.sources, job.num_rows, -1);
  int32_t slot = 0;
  for (int64_t token = 0; token < job.dest_idx.cols; ++token) {
    for (int64_t choice = 0; choice < job.dest_idx.rows; ++choice, ++slot) {
      const int32_t row = job.row(token, choice);
      job.rows[slot] = row;
      if (row >= 0) job.sources[row] = slot;
    }
  }
}

void backend::plan_from_chunks(const Cpu&, const ChunksJob& job) {
  std::fill_n(job.rows, job.num_rows, -1);
  std::fill_n(job.sources, job.num_rows, -1);
  std::vector<int64_t> starts(job.sizes.rows);
  for (int64_t chunk = 1; chunk < job.sizes.rows; ++chunk)
    starts[chunk] = starts[chunk - 1] + job.size(chunk - 1);
  int64_t row = 0;
  for (int64_t place = 0; place < job.order.rows && row < job.num_rows; ++place) {
    const int32_t chunk = job.chunk_at(place);
    for (int64_t i = 0; i < job.size(chunk); ++i) job.assign_row(starts[chunk] + i, row++);
  }
}

void backend::pick_scores(const Cpu& device, const ScoresJob& job) {
  cpu::for_each(device, job.out.rows, job.out.cols, [&](int64_t token) {
    for (int32_t choice = 0; choice < job.row_map.k; ++choice) {
      const int32_t expert = job.expert(static_cast<int32_t>(token), choice);
      cpu::set_float(job.out, token, choice,
                     expert < 0 ? 0 : cpu::float_at<double>(job.in, token, expert));
    }
  });
}

void backend::place_scores(const Cpu& device, const ScoresJob& job) {
  cpu::for_each(device, job.out.rows, job.out.cols * job.row_map.k, [&](int64_t token) {
    for (int32_t expert = 0; expert < job.out.cols; ++expert) {
      double sum = 0;
      for (int32_t choice = 0; choice < job.row_map.k; ++choice) {
        if (job.expert(static_cast<int32_t>(token), choice) != expert) continue;
        sum += cpu::float_at<double>(job.in, token, choice);
      }
      cpu::set_float(job.out, token, expert, sum);
    }
  });
}

}  // namespace tokenyard::detail
