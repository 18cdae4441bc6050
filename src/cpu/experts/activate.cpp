// The activation as a pass of its own. A thread takes whole rows, a strip of columns at a time.
#include <cstdlib>
#include <cstring>

#include "core/backend.h"
#include "cpu/gemm/strip.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

void zero_row(const Matrix& matrix, int64_t row) {
  std::memset(address_of(matrix, row), 0, matrix.cols * size_of(matrix.dtype));
}

template <class S>
void activate_row(const ActivateJob& job, Converter<S> converter, Strip<S>& strip, int32_t row) {
  const bool is_backward = job.grad_pre.data != nullptr;
  const int32_t slot = job.slot(row);
  if (slot < 0) return zero_row(is_backward ? job.grad_pre : job.out, row);
  const auto [token, choice] = std::div(slot, job.row_map.k);
  const auto weight = float_at<S>(job.weights, token, choice);
  double dot = 0;
  for (int64_t first = 0; first < job.width; first += strip.kColumns) {
    strip.select(first, strip.kColumns);
    strip.load(job.pre, row);
    if (is_backward) {
      converter.read(address_of(job.grad, row, first), strip.grad.data(), strip.count());
      dot += strip.differentiate(weight);
      strip.store(job.grad_pre, row);
    } else {
      strip.activate();
      for (S& value : strip.gate) value *= weight;
      converter.write(strip.gate.data(), address_of(job.out, row, first), strip.count());
    }
  }
  if (is_backward) set_float(job.grad_weights, token, choice, dot);
}

void activate_rows(const Cpu& device, const ActivateJob& job) {
  visit_converter(job.pre.dtype, [&](auto converter) {
    for_ranges(device, job.pre.rows, 4 * job.pre.cols, [&](int64_t begin, int64_t end) {
      Strip strip(job.activation, job.width, converter);
      for (auto row = static_cast<int32_t>(begin); row < end; ++row)
        activate_row(job, converter, strip, row);
    });
  });
}

}  // namespace
}  // namespace cpu

void backend::activate(const Cpu& device, const ActivateJob& job) {
  cpu::map_pages(device, job.out);
  cpu::activate_rows(device, job);
}

void backend::activate_backward(const Cpu& device, const ActivateJob& job) {
  for (int64_t token = 0; job.row_map.k > 0 && token < job.row_map.num_tokens; ++token)
    cpu::zero_row(job.grad_weights, token);
  cpu::map_pages(device, job.grad_pre);
  cpu::activate_rows(device, job);
}

void backend::zero_empty_experts(const Cpu& device, const int32_t* offsets,
                                 const Matrix& per_expert) {
  cpu::for_each(device, per_expert.rows, per_expert.cols, [&](int64_t expert) {
    if (offsets[expert] == offsets[expert + 1]) cpu::zero_row(per_expert, expert);
  });
}

void backend::zero_padding(const Cpu& device, const RowMap& row_map, const Matrix& rows) {
  cpu::for_each(device, rows.rows, 16, [&](int64_t row) {
    if (row_map.is_padding(static_cast<int32_t>(row))) cpu::zero_row(rows, row);
  });
}

}  // namespace tokenyard::detail
