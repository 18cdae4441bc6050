// Threads total their chunks of rows, and then make the running sums from the totals above.
#include <algorithm>

#include "core/backend.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {

size_t backend::cumsum_bytes(const Cpu&, int64_t rows, int64_t cols) {
  return layout_bytes<cpu::ChunkCounts>(rows, cols);
}

void backend::cumsum(const Cpu& device, const CumsumJob& job, Arena arena) {
  const int64_t cols = job.in.cols;
  const cpu::ChunkCounts layout(arena, job.in.rows, cols);
  auto* totals = reinterpret_cast<uint32_t*>(layout.counts);  // The sums wrap.
  const auto add_rows = [&](bool write) {
    cpu::for_each(device, layout.chunks.count, cpu::kElementsPerTask, [&](int64_t chunk) {
      uint32_t* sums = totals + chunk * cols;
      const int64_t end = layout.chunks.end(chunk);
      for (int64_t row = layout.chunks.begin(chunk); row < end; ++row) {
        const auto* in = row_of<uint32_t>(job.in, row);
        for (int64_t col = 0; col < cols; ++col) sums[col] += in[col];
        if (write) std::copy_n(sums, cols, row_of<uint32_t>(job.out, row));
      }
    });
  };
  std::fill_n(totals, layout.chunks.count * cols, 0);
  add_rows(false);
  for (int64_t col = 0; col < cols; ++col) {
    layout.chunks.accumulate(totals + col, cols, static_cast<uint32_t>(job.start));
  }
  add_rows(true);
}

}  // namespace tokenyard::detail
