// On the host, dispatch_fp8 makes a token's codes once, on the stack, and copies them to its rows.
#include <array>
#include <cstring>

#include "core/backend.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

constexpr int kNarrowestBlock = 32;
static_assert(ColumnSplit::kColumnStep % 128 == 0, "a split must not cut a block");

void quantize_columns(const SpreadFp8Job& job, int32_t token, ColumnRange columns,
                      bool is_non_temporal) {
  const simd::Kernels& kernels = *isa().kernels;
  std::array<float, ColumnSplit::kMostColumns> values;
  std::array<uint8_t, ColumnSplit::kMostColumns> codes;
  std::array<float, ColumnSplit::kMostColumns / kNarrowestBlock> scales;
  isa()
      .rows(job.x.dtype)
      .to_floats(address_of(job.x, token, columns.first), values.data(), columns.width);
  const int64_t blocks = ceil_div(columns.width, job.block);
  for (int64_t b = 0; b < blocks; ++b) {
    const int64_t first = b * job.block;
    const auto count = static_cast<int>(lesser<int64_t>(job.block, columns.width - first));
    scales[b] = job.scale(kernels.largest_magnitude(&values[first], count));
    kernels.to_e4m3(&values[first], 1 / scales[b], &codes[first], count);
  }
  for (int32_t choice = 0; choice < job.row_map.k; ++choice) {
    const int32_t row = job.row_map.row(token, choice);
    if (row < 0) continue;
    void* out = address_of(job.codes, row, columns.first);
    if (is_non_temporal) {
      kernels.copy_non_temporal(codes.data(), out, columns.width);
    } else {
      std::memcpy(out, codes.data(), columns.width);
    }
    for (int64_t b = 0; b < blocks; ++b)
      row_of<float>(job.scales, columns.first / job.block + b)[row] = scales[b];
  }
}

}  // namespace
}  // namespace cpu

void backend::spread_fp8(const Cpu& device, const SpreadFp8Job& job) {
  const cpu::Isa& isa = cpu::isa();
  const bool is_non_temporal = cpu::outgrows_cache(job.codes);
  cpu::map_pages(device, job.codes);
  cpu::map_pages(device, job.scales);
  const cpu::ColumnSplit split(job.x.rows, job.x.cols);
  cpu::for_ranges(
      device, split.items(), 4 * split.width + job.row_map.k, [&](int64_t begin, int64_t end) {
        for (int64_t item = begin; item < end; ++item)
          cpu::quantize_columns(job, split.token(item), split.columns(item), is_non_temporal);
        if (is_non_temporal) isa.kernels->fence();
      });
  cpu::for_each(device, job.codes.rows, job.codes.cols, [&](int64_t row) {
    if (!job.row_map.is_padding(static_cast<int32_t>(row))) return;
    std::memset(address_of(job.codes, row), 0, job.codes.cols);
    for (int64_t b = 0; b < job.scales.rows; ++b) row_of<float>(job.scales, b)[row] = job.scale(0);
  });
}

}  // namespace tokenyard::detail
