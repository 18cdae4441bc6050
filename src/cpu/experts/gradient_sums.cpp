// These make the gradients of the biases and of the routing weights, which are sums in a fixed
// order.
#include <algorithm>
#include <array>

#include "core/backend.h"
#include "cpu/gemm/strip.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

constexpr int kColumns = 256;

template <class S>
void sum_segment(const SegmentSumsJob& job, Converter<S> converter, int64_t expert, int64_t col) {
  const Segment& segment = job.schedule.segments[expert];
  const auto count = lesser<int64_t>(kColumns, job.rows.cols - col);
  std::array<S, kColumns> total{};
  std::array<S, kColumns> values{};
  for (int32_t first = segment.begin; first < segment.end; first += kTileRows) {
    std::array<S, kColumns> sums{};
    for (int32_t row = first; row < lesser(first + kTileRows, segment.end); ++row) {
      const int32_t source = job.gathers ? job.schedule.tokens[row] : row;
      if (source < 0) continue;
      converter.read(address_of(job.rows, source, col), values.data(), count);
      const S weight = job.is_weighted ? static_cast<const S*>(job.schedule.weights)[row] : 1;
      for (int i = 0; i < kColumns; ++i) sums[i] += weight * values[i];
    }
    for (int i = 0; i < kColumns; ++i) total[i] += sums[i];
  }
  converter.write(total.data(), address_of(job.out, expert, col), count);
}

}  // namespace
}  // namespace cpu

void backend::segment_sums(const Cpu& device, const SegmentSumsJob& job) {
  const int64_t experts = job.out.rows;
  const int64_t cost = cpu::kColumns * ceil_div(job.schedule.num_rows, experts);
  cpu::visit_converter(job.out.dtype, [&](auto converter) {
    // With columns outermost, all threads share a busy expert.
    cpu::for_each(device, experts * ceil_div(job.rows.cols, cpu::kColumns), cost, [&](int64_t i) {
      cpu::sum_segment(job, converter, i % experts, i / experts * cpu::kColumns);
    });
  });
}

void backend::routing_gradient(const Cpu& device, const RoutingGradientJob& job) {
  const auto dot = cpu::isa().rows(job.grad.dtype).dot;
  const int32_t k = job.row_map.k;
  cpu::for_each(device, job.out.rows * k, job.dots.cols + job.bias.cols, [&](int64_t slot) {
    const int32_t row = job.row_map.own_row(static_cast<int32_t>(slot));
    double sum = 0;
    for (int64_t i = 0; row >= 0 && i < job.dots.cols; ++i)
      sum += cpu::float_at<double>(job.dots, row, i);
    if (row >= 0 && job.bias.cols > 0)
      sum +=
          dot(address_of(job.grad, slot / k), address_of(job.bias, job.expert(row)), job.bias.cols);
    cpu::set_float(job.out, slot / k, slot % k, sum);
  });
}

}  // namespace tokenyard::detail
