// This spreads on the host. A dot belongs to one thread, so the thread count does not change it.
#include <cstring>

#include "core/backend.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

class Spreader {
 public:
  explicit Spreader(const SpreadJob& job)
      : job_(job),
        isa_(isa()),
        size_(size_of(job.x.dtype)),
        is_non_temporal_(outgrows_cache(job.out)) {}

  void move(int32_t token, ColumnRange columns) const {
    const bool takes_dots = job_.dots.data != nullptr && columns.first == 0;
    if (takes_dots)
      std::memset(address_of(job_.dots, token), 0, job_.dots.cols * size_of(job_.dots.dtype));
    const int32_t source = columns.width > 0 ? job_.source(token) : -1;
    for (int32_t choice = 0; source >= 0 && choice < job_.row_map.k; ++choice) {
      const int32_t row = job_.row(token, choice);
      if (row < 0) continue;
      if (job_.out.data != nullptr) write(source, row, token, choice, columns);
      if (!takes_dots) continue;
      set_float(job_.dots, token, choice,
                isa_.rows(job_.x.dtype)
                    .dot(address_of(job_.x, source), address_of(job_.dot_with, row), job_.x.cols));
    }
  }

  void finish() const {
    if (is_non_temporal_) isa_.kernels->fence();
  }

 private:
  void write(int32_t source, int32_t row, int32_t token, int32_t choice,
             ColumnRange columns) const {
    const void* x = address_of(job_.x, source, columns.first);
    void* out = address_of(job_.out, row, columns.first);
    if (job_.weights.data == nullptr) {
      if (is_non_temporal_) return isa_.kernels->copy_non_temporal(x, out, columns.width * size_);
      std::memcpy(out, x, columns.width * size_);
      return;
    }
    const auto weight = float_at<double>(job_.weights, token, choice);
    const simd::RowKernels& kernels = isa_.rows(job_.x.dtype);
    if (!is_non_temporal_) return kernels.scale(x, weight, out, columns.width);
    const void* upcoming =
        job_.dots.data != nullptr ? address_of(job_.dot_with, row, columns.first) : x;
    kernels.scale_non_temporal(x, weight, out, columns.width, upcoming);
  }

  const SpreadJob& job_;
  const Isa& isa_;
  int64_t size_;
  bool is_non_temporal_;
};

}  // namespace
}  // namespace cpu

void backend::spread(const Cpu& device, const SpreadJob& job) {
  const cpu::Spreader spreader(job);
  const int64_t hidden = job.x.cols;
  const int64_t num_tokens = job.row_map.num_tokens;
  cpu::map_pages(device, job.out);
  const cpu::ColumnSplit split(num_tokens, hidden);
  const int64_t cost =
      (job.row_map.num_rows / std::max<int64_t>(num_tokens, 1)) * split.width + job.row_map.k;
  cpu::for_ranges(device, split.items(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item)
      spreader.move(split.token(item), split.columns(item));
    spreader.finish();
  });
  cpu::for_each(device, hidden > 0 ? job.out.rows : 0, hidden, [&](int64_t row) {
    if (job.is_padding(static_cast<int32_t>(row)))
      std::memset(address_of(job.out, row), 0, hidden * size_of(job.out.dtype));
  });
}

}  // namespace tokenyard::detail
