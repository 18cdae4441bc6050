// spread on the host. A token belongs to one thread, so its dots do not depend on the thread count.
#include <array>
#include <cstring>
#include <numeric>

#include "core/backend.h"
#include "cpu/convert.h"
#include "cpu/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// Independent partial sums in a dot product, so that the compiler may vectorise it.
constexpr int64_t kLanes = 16;
/// Columns after which the partial sums move to a double, which bounds the error at any width.
constexpr int64_t kColumnsPerFlush = 1024;

template <class T>
double dot(const T* a, const T* b, int64_t hidden) {
  double total = 0;
  int64_t col = 0;
  while (col + kLanes <= hidden) {
    std::array<Sum<T>, kLanes> partial{};
    for (const int64_t end = lesser(col + kColumnsPerFlush, hidden); col + kLanes <= end;
         col += kLanes) {
      for (int64_t i = 0; i < kLanes; ++i) partial[i] += widen(a[col + i]) * widen(b[col + i]);
    }
    total = std::accumulate(partial.begin(), partial.end(), total);
  }
  for (; col < hidden; ++col) total += widen(a[col]) * widen(b[col]);
  return total;
}

template <class T>
void write_row(const SpreadJob& job, const T* x, int32_t token, int32_t choice, T* out) {
  const int64_t hidden = job.x.cols;
  if constexpr (!std::is_same_v<T, std::byte>) {
    if (job.weights.data != nullptr) {
      const auto weight = float_at<Sum<T>>(job.weights, token, choice);
      for (int64_t col = 0; col < hidden; ++col) out[col] = narrow<T>(weight * widen(x[col]));
      return;
    }
  }
  std::memcpy(out, x, hidden * sizeof(T));
}

template <class T>
void spread_token(const SpreadJob& job, int32_t token) {
  const int32_t source = job.x.cols > 0 ? job.source(token) : -1;
  for (int32_t choice = 0; choice < job.routes.k; ++choice) {
    const int32_t row = source < 0 ? -1 : job.row(token, choice);
    if (row >= 0 && job.out.data != nullptr) {
      write_row(job, row_of<T>(job.x, source), token, choice, row_of<T>(job.out, row));
    }
    if constexpr (!std::is_same_v<T, std::byte>) {
      if (job.dots.data == nullptr) continue;
      const double value =
          row < 0 ? 0 : dot(row_of<T>(job.x, source), row_of<T>(job.dot_with, row), job.x.cols);
      set_float(job.dots, token, choice, value);
    }
  }
}

template <class T>
void spread(const Cpu& device, const SpreadJob& job) {
  const int64_t hidden = job.x.cols;
  for_each(device, job.routes.num_tokens, job.routes.k * hidden,
           [&](int64_t token) { spread_token<T>(job, static_cast<int32_t>(token)); });
  for_each(device, hidden > 0 ? job.out.rows : 0, hidden, [&](int64_t row) {
    if (job.is_padding(static_cast<int32_t>(row))) {
      std::memset(row_of<T>(job.out, row), 0, hidden * sizeof(T));
    }
  });
}

}  // namespace
}  // namespace cpu

void backend::spread(const Cpu& device, const SpreadJob& job) {
  if (job.x.dtype == DType::kByte) return cpu::spread<std::byte>(device, job);
  visit_float(job.x.dtype, [&]<class T>(T) { cpu::spread<T>(device, job); });
}

}  // namespace tokenyard::detail
