// This reduces on the host. One thread sums some columns of a token's rows, in order.
#include <algorithm>
#include <array>

#include "core/backend.h"
#include "cpu/plan/counting_sort.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// This collects a token's rows into batches for the SIMD loop.
class TokenSum {
 public:
  TokenSum(const ReduceJob& job, const simd::RowKernels& kernels, ColumnRange columns)
      : job_(job), kernels_(kernels), first_(columns.first) {
    args_.width = columns.width;
    args_.is_non_temporal = outgrows_cache(job.rows);
    args_.carry = carry_.data();
  }

  void add_row(int32_t row, int32_t weight_row, int32_t weight_col) {
    add_term(
        address_of(job_.rows, row, first_),
        job_.weights.data != nullptr ? float_at<double>(job_.weights, weight_row, weight_col) : 1);
  }

  void finish(int32_t token) {
    std::array<double, ColumnSplit::kMostColumns> as_doubles;
    std::array<float, ColumnSplit::kMostColumns> as_floats;
    if (job_.add.data != nullptr && job_.add.dtype == job_.rows.dtype) {
      add_term(address_of(job_.add, token, first_), 1);
    } else if (job_.add.data != nullptr) {
      args_.addend = job_.rows.dtype == DType::kFloat64 ? widen_addend(token, as_doubles.data())
                                                        : widen_addend(token, as_floats.data());
    }
    args_.out = address_of(job_.out, token, first_);
    kernels_.sum(args_);
  }

 private:
  void add_term(const void* values, double weight) {
    if (args_.count == simd::SumArgs::kMaxTerms) {
      kernels_.sum(args_);
      args_.resumes = true;
      args_.count = 0;
    }
    args_.rows[args_.count] = values;
    args_.weights[args_.count++] = weight;
  }

  template <class S>
  const void* widen_addend(int32_t token, S* wide) const {
    visit_float(job_.add.dtype, [&]<class A>(A) {
      const A* values = row_of<A>(job_.add, token) + first_;
      std::transform(values, values + args_.width, wide,
                     [](A value) { return static_cast<S>(widen(value)); });
    });
    return wide;
  }

  const ReduceJob& job_;
  const simd::RowKernels& kernels_;
  int64_t first_;
  simd::SumArgs args_{};
  std::array<double, ColumnSplit::kMostColumns> carry_;
};

/// add_rows(token, sum) calls sum.add_row for each of a token's rows.
template <class AddRows>
void reduce(const Cpu& device, const ReduceJob& job, const AddRows& add_rows) {
  const simd::RowKernels& kernels = isa().rows(job.rows.dtype);
  const ColumnSplit split(job.out.rows, job.out.cols);
  map_pages(device, job.out);
  const int64_t cost = (job.rows.rows / job.out.rows + 1) * split.width;
  for_ranges(device, split.items(), cost, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) {
      TokenSum sum(job, kernels, split.columns(item));
      add_rows(split.token(item), sum);
      sum.finish(split.token(item));
    }
    isa().kernels->fence();
  });
}

/// Token t's rows, ascending, are order[starts[t]] up to order[starts[t + 1]].
struct Groups {
  CountingSort sort;
  int32_t* starts;
  int32_t* order;

  Groups(Arena& arena, int32_t num_rows, int32_t num_tokens)
      : sort(arena, num_rows, num_tokens),
        starts(arena.take<int32_t>(int64_t{num_tokens} + 1)),
        order(arena.take<int32_t>(num_rows)) {}
};

}  // namespace
}  // namespace cpu

void backend::reduce(const Cpu& device, const ReduceJob& job, const RowMap& row_map) {
  cpu::reduce(device, job, [&](int32_t token, cpu::TokenSum& sum) {
    for (int32_t choice = 0; choice < row_map.k; ++choice) {
      const int32_t row = row_map.row(token, choice);
      if (row >= 0) sum.add_row(row, token, choice);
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
  cpu::reduce(device, job, [&](int32_t token, cpu::TokenSum& sum) {
    for (int32_t i = groups.starts[token]; i < groups.starts[token + 1]; ++i) {
      sum.add_row(groups.order[i], groups.order[i], 0);
    }
  });
}

}  // namespace tokenyard::detail
