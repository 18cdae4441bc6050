// reduce on the host. One thread sums a token's rows in order, a tile of columns at a time.
#include <algorithm>
#include <array>

#include "core/backend.h"
#include "cpu/convert.h"
#include "cpu/counting_sort.h"
#include "cpu/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// Columns whose sums stay in the L1 cache while a token's rows stream past.
constexpr int64_t kTile = 2048;

/// for_rows(token, add_row) calls add_row(row, weight_row, weight_col) for each of a token's rows.
template <class T, class ForRows>
void reduce_token(const ReduceJob& job, int32_t token, const ForRows& for_rows) {
  std::array<Sum<T>, kTile> sums;
  for (int64_t first = 0; first < job.out.cols; first += kTile) {
    const int64_t width = lesser(kTile, job.out.cols - first);
    std::fill_n(sums.begin(), width, 0);
    for_rows(token, [&](int32_t row, int32_t weight_row, int32_t weight_col) {
      const Sum<T> weight =
          job.weights.data != nullptr ? float_at<Sum<T>>(job.weights, weight_row, weight_col) : 1;
      const T* values = row_of<T>(job.rows, row) + first;
      for (int64_t col = 0; col < width; ++col) sums[col] += weight * widen(values[col]);
    });
    if (job.add.data != nullptr) {
      visit_float(job.add.dtype, [&]<class A>(A) {
        const A* values = row_of<A>(job.add, token) + first;
        for (int64_t col = 0; col < width; ++col)
          sums[col] += static_cast<Sum<T>>(widen(values[col]));
      });
    }
    T* out = row_of<T>(job.out, token) + first;
    for (int64_t col = 0; col < width; ++col) out[col] = narrow<T>(sums[col]);
  }
}

template <class ForRows>
void reduce(const Cpu& device, const ReduceJob& job, const ForRows& for_rows) {
  const int64_t cost = (job.rows.rows / job.out.rows + 1) * job.out.cols;
  visit_float(job.out.dtype, [&]<class T>(T) {
    for_each(device, job.out.rows, cost,
             [&](int64_t token) { reduce_token<T>(job, static_cast<int32_t>(token), for_rows); });
  });
}

/// Token t's rows, ascending, are order[starts[t]] up to order[starts[t + 1]].
struct Groups {
  CountingSort sort;
  int32_t* starts;
  int32_t* order;

  Groups(Arena& arena, int32_t num_rows, int32_t num_tokens)
      : sort(arena, num_rows, num_tokens),
        starts(arena.take(int64_t{num_tokens} + 1)),
        order(arena.take(num_rows)) {}
};

}  // namespace
}  // namespace cpu

void backend::reduce(const Cpu& device, const ReduceJob& job, const Routes& routes) {
  cpu::reduce(device, job, [&](int32_t token, auto&& add_row) {
    for (int32_t choice = 0; choice < routes.k; ++choice) {
      const int32_t row = routes.row(token, choice);
      if (row >= 0) add_row(row, token, choice);
    }
  });
}

size_t backend::scatter_bytes(const Cpu&, int32_t num_rows, int32_t num_tokens) {
  return layout_bytes<cpu::Groups>(num_rows, num_tokens);
}

void backend::scatter(const Cpu& device, const ReduceJob& job, const IdSequence& tokens,
                      Arena arena) {
  const cpu::Groups groups(arena, tokens.size(), tokens.limit);
  groups.starts[0] = 0;
  groups.sort.count(device, tokens, [&](int32_t token, int32_t total) {
    groups.starts[token + 1] = groups.starts[token] + total;
  });
  groups.sort.rank(device, tokens, [&](int32_t row, int32_t token, int32_t rank) {
    if (token < tokens.limit) groups.order[groups.starts[token] + rank] = row;
  });
  cpu::reduce(device, job, [&](int32_t token, auto&& add_row) {
    for (int32_t i = groups.starts[token]; i < groups.starts[token + 1]; ++i) {
      add_row(groups.order[i], groups.order[i], 0);
    }
  });
}

}  // namespace tokenyard::detail
