#include <array>
#include <cmath>

#include "core/backend.h"
#include "cpu/formats/decode.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

constexpr auto kWiden = [](auto value) { return widen(value); };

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
  const Scale scale = QuantizeJob::fit<Format>(low, high);
  job.store<Format>(at, scale);
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col; col < at.col + at.cols; col += 8 / Format::kBits)
      job.encode<Format>(row, col, scale, reader(row));
  }
}

}  // namespace

void decode_row(const Packed& packed, int64_t expert, int32_t row, int32_t col, int count,
                float* out) {
  int done = 0;
  if (packed.is_regular && col % kRun == 0) {
    const auto decode = isa().kernels->decode_runs[static_cast<int>(packed.format)];
    const int64_t first = packed.first_scale(expert) + (row >> packed.row_shift) * packed.scales.stride;
    const uint8_t* codes = packed.codes_of(expert, row);
    while (count - done >= kRun) {
      simd::RunArgs args;
      args.codes = codes + (col + done) / 8 * packed.bits;
      args.out = out + done;
      args.count = lesser((count - done) / kRun, simd::RunArgs::kMostRuns);
      for (int i = 0; i < args.count; ++i, done += kRun) {
        const Scale scale = packed.scale_at(first + ((col + done) >> packed.col_shift), kWiden);
        args.factors[i] = scale.factor;
        args.zeros[i] = static_cast<int32_t>(scale.zero);
      }
      decode(args);
    }
  }
  if (done == count) return;
  packed.decode(expert, row, col + done, count - done, kWiden,
                [&](int i, float value) { out[done + i] = value; });
}

}  // namespace cpu

void backend::quantize(const Cpu& device, const QuantizeJob& job) {
  const int64_t cost = int64_t{job.like.block_rows} * job.like.block_cols;
  visit_float(job.weight.dtype, [&]<class T>(T) {
    visit_format(job.like.format, [&]<class Format>(Format) {
      cpu::for_each(device, job.num_blocks, cost,
                    [&](int64_t block) { cpu::quantize_block<T, Format>(job, job.place(block)); });
    });
  });
}

void backend::dequantize(const Cpu& device, const Packed& packed, const Matrix& out) {
  const simd::RowKernels& kernels = cpu::isa().rows(out.dtype);
  cpu::for_each(device, out.rows, out.cols, [&](int64_t row) {
    std::array<float, 1024> values{};
    for (int32_t col = 0; col < packed.cols; col += values.size()) {
      const int count = lesser<int>(packed.cols - col, values.size());
      cpu::decode_row(packed, row / packed.rows, static_cast<int32_t>(row % packed.rows), col, count,
                      values.data());
      kernels.from_floats(values.data(), address_of(out, row, col), count);
    }
  });
}

}  // namespace tokenyard::detail
