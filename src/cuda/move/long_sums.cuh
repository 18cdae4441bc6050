// These make sums of very many rows, such as those of a token that all padding points at.
//
// Row order makes each column's sum one chain of additions, so only columns can be shared out. A
// block takes 32 columns of one sum. Eight warps load and weigh the next rows while a ninth, with a
// lane for each column, adds the last ones from shared memory.
#pragma once

#include <cstdint>

#include "core/move/jobs.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail::cuda {

constexpr int kLongLoaders = 256;
constexpr int kLongThreads = kLongLoaders + kWarp;
/// So many fit in the shared memory that kernels are given.
constexpr int kLongBlocksPerSm = 3;

/// The rows from which a sum is long. A loader looks at every such position of the sorted rows,
/// which cannot miss a long sum. Shorter ones take reduce at most a quarter of a microsecond a row.
inline int32_t long_sum_rows(int32_t num_rows) {
  return static_cast<int32_t>(greater<int64_t>(256, ceil_div(num_rows, kLongLoaders)));
}

/// The whole block sums columns [32 * slice, 32 * slice + 32) of the rows entries[0..count).
template <class T, bool kAligned>
__device__ void sum_slice(const ReduceJob& job, const Sorted::Entry* entries, int32_t count,
                          int32_t token, int64_t slice) {
  constexpr int kLanes = kWarp / kPerVector<T>;  // So many loading threads share a row.
  constexpr int kLoads = 4;
  constexpr int kRows = kLoads * kLongLoaders / kLanes;
  // The spare columns put neighbouring rows in other banks.
  alignas(16) __shared__ Sum<T> terms[kRows][kWarp + 4];
  const int thread = static_cast<int>(threadIdx.x);

  if (thread >= kLongLoaders) {
    const int lane = thread - kLongLoaders;
    Sum<T> sum = 0;
    for (int64_t first = 0; first < count; first += kRows) {
      __syncthreads();
      __syncthreads();
#pragma unroll 32
      for (int row = 0; row < kRows; ++row) sum += terms[row][lane];
    }
    const int64_t col = slice * kWarp + lane;
    if (col < job.out.cols) row_of<T>(job.out, token)[col] = narrow<T>(sum);
    return;
  }

  const Columns<T, kAligned> columns(slice, thread % kLanes, kLanes, job.out.cols);
  const auto place = [&](int i) { return i * (kLongLoaders / kLanes) + thread / kLanes; };
  const auto look_up = [&](int64_t position) {
    return position < count && columns.any() ? entries[position].slot : -1;
  };
  int32_t rows[kLoads];
#pragma unroll
  for (int i = 0; i < kLoads; ++i) rows[i] = look_up(place(i));
  for (int64_t first = 0; first < count; first += kRows) {
    Loaded vectors[kLoads];
    int32_t later[kLoads];
    Sum<T> weights[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (rows[i] >= 0) vectors[i] = columns.load(job.rows, rows[i]);
      later[i] = look_up(first + kRows + place(i));
      weights[i] = 1;
    }
    if (job.weights.data != nullptr) {
      load_floats(
          job.weights, weights, [&](int i) { return rows[i] >= 0; },
          [&](int i) { return rows[i] * job.weights.stride; });
    }
    __syncthreads();  // The last terms have now been added.
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      Wide<T> term;  // Zeros past the end change no sum.
      term.add_scaled(weights[i], vectors[i].vector());
#pragma unroll
      for (int c = 0; c < kPerVector<T>; ++c)
        terms[place(i)][thread % kLanes * kPerVector<T> + c] = term.values[c];
      rows[i] = later[i];
    }
    __syncthreads();
  }
}

/// This follows the reduce kernel, which skips these tokens. That one has waited for the sort, so
/// this one works beside it and waits only at its end.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kLongThreads, kLongBlocksPerSm)
    long_sums_kernel(ReduceJob job, Sorted sorted, int32_t long_rows) {
  __shared__ int32_t tokens[kLongThreads];
  __shared__ uint32_t found[kLongThreads / kWarp];
  const int64_t position = int64_t{threadIdx.x} * long_rows;
  const int32_t key = position < job.rows.rows ? sorted.entries[position].key : -1;
  const bool is_first_look = key >= 0 && key < job.out.rows &&
                             position - sorted.starts[key] < long_rows &&
                             sorted.starts[key + 1] - sorted.starts[key] >= long_rows;
  tokens[threadIdx.x] = key;
  const uint32_t votes = ballot(is_first_look);
  if (threadIdx.x % kWarp == 0) found[threadIdx.x / kWarp] = votes;
  __syncthreads();

  const int64_t slices = ceil_div(job.out.cols, kWarp);
  int64_t slice = blockIdx.x;  // It counts on through all the long tokens.
  for (int word = 0; word < kLongThreads / kWarp; ++word) {
    for (uint32_t bits = found[word]; bits != 0; bits &= bits - 1) {
      const int32_t token = tokens[word * kWarp + __ffs(static_cast<int>(bits)) - 1];
      for (; slice < slices; slice += gridDim.x) {
        const int32_t start = sorted.starts[token];
        sum_slice<T, kAligned>(job, sorted.entries + start, sorted.starts[token + 1] - start, token,
                               slice);
      }
      slice -= slices;
    }
  }
  await_inputs();
}

inline void launch_long_sums(const Cuda& device, const ReduceJob& job, const Sorted& sorted,
                             int32_t long_rows) {
  const int64_t most_slices = job.rows.rows / long_rows * ceil_div(job.out.cols, kWarp);
  const int64_t blocks =
      lesser<int64_t>(most_slices, kLongBlocksPerSm * device_info().multiprocessors);
  visit_float(job.out.dtype, [&](auto type) {
    visit_alignment({job.rows}, [&](auto aligned) {
      launch<long_sums_kernel<decltype(type), decltype(aligned)::value>>(
          device, blocks, kLongThreads, job, sorted, long_rows);
    });
  });
}

}  // namespace tokenyard::detail::cuda
