#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "core/backend.h"
#include "cpu/formats/dequantize.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

template <class T, class Format>
void quantize_block(const QuantizeJob& job, const QuantizeJob::Place& at) {
  const auto reader = [&](int64_t row) {
    return [values = row_of<T>(job.weight, row)](int32_t col) {
      return static_cast<float>(widen(values[col]));
    };
  };
  float low = 0;
  float high = 0;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col; col < at.col + at.cols; ++col) {
      const float value = reader(row)(col);
      low = lesser(low, value);
      high = greater(high, std::isnan(value) ? INFINITY : value);
    }
  }
  const Scale scale = job.fit<Format>(at, low, high);
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col; col < at.col + at.cols; col += Format::kPerByte)
      job.encode<Format>(row, col, scale, reader(row));
  }
}

template <class T, class Format>
void fit_row_scales(const Cpu& device, const QuantizeJob& job) {
  const int64_t rows = job.like.rows;
  for_each(device, job.weight.rows, job.weight.cols, [&](int64_t row) {
    float largest = 0;
    for (int64_t col = 0; col < job.weight.cols; ++col)
      largest =
          std::fmax(largest, std::fabs(static_cast<float>(widen(row_of<T>(job.weight, row)[col]))));
    job.row_scale(row) = largest;
  });
  for (int64_t first = 0; first < job.weight.rows; first += rows) {
    const std::span own(&job.row_scale(first), rows);
    std::ranges::fill(own, Format::fit_rows(std::ranges::max(own)));
  }
}

}  // namespace
}  // namespace cpu

void backend::quantize(const Cpu& device, const QuantizeJob& job) {
  const int64_t cost = int64_t{job.like.block_rows} * job.like.block_cols;
  visit_float(job.weight.dtype, [&]<class T>(T) {
    visit_format(job.like.format, [&]<class Format>(Format) {
      if constexpr (Format::kInfo.has_row_scales) cpu::fit_row_scales<T, Format>(device, job);
      cpu::for_each(device, job.num_blocks, cost,
                    [&](int64_t block) { cpu::quantize_block<T, Format>(job, job.place(block)); });
    });
  });
}

void backend::dequantize(const Cpu& device, const DequantizeJob& job) {
  const Packed& packed = job.packed;
  const Matrix& out = job.out;
  job.experts.list_tiles(0, 1);
  const cpu::Isa& isa = cpu::isa();
  cpu::for_each(device, out.rows, out.cols, [&](int64_t row) {
    const int64_t expert = job.experts.first + row / packed.rows;
    if (job.experts.skips(expert)) return;
    const cpu::Dequantizer dequantizer(isa, packed, expert);
    std::array<float, 1024> values;
    for (int32_t col = 0; col < packed.cols; col += values.size()) {
      const int count = lesser<int>(packed.cols - col, values.size());
      // This goes by way of float32, whose kernels keep subnormal values.
      dequantizer.dequantize(static_cast<int32_t>(row % packed.rows), col, count, DType::kFloat32,
                             values.data());
      isa.rows(out.dtype).from_floats(values.data(), address_of(out, row, col), count);
    }
  });
}

}  // namespace tokenyard::detail
