// These make running sums down columns. Adjacent threads take adjacent columns; the threads of one
// column take runs of kCumsumRun rows, and together advance a step at a time. Integer sums have one
// result.
#include <algorithm>
#include <bit>

#include "core/backend.h"
#include "cuda/common/block_scan.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/cumsum.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

using Scan = BlockScan<kCumsumThreads>;

/// This is where a thread works.
struct Position {
  int64_t col;
  int64_t chunk;
  int group;  // It counts among the threads of its column.
  int groups;

  __device__ explicit Position(const ColumnSums::Grid& grid)
      : col((int64_t{blockIdx.x % grid.strips} << grid.lane_bits) +
            (threadIdx.x & ((1U << grid.lane_bits) - 1))),
        chunk(blockIdx.x / grid.strips),
        group(static_cast<int>(threadIdx.x >> grid.lane_bits)),
        groups(kCumsumThreads >> grid.lane_bits) {}

  /// This thread's share of the sum of its column over rows [begin, end).
  [[nodiscard]] __device__ uint32_t share(const ConstMatrix& in, int64_t begin, int64_t end) const {
    uint32_t sum = 0;
    for (int64_t first = begin + group; col < in.cols && first < end;
         first += groups * kCumsumRun) {
#pragma unroll
      for (int i = 0; i < kCumsumRun; ++i) {
        const int64_t row = first + i * groups;
        sum += row < end ? row_of<uint32_t>(in, row)[col] : 0;
      }
    }
    return sum;
  }
};

/// This totals every chunk but the last.
__global__ void __launch_bounds__(kCumsumThreads)
    total_kernel(ConstMatrix in, ColumnSums::Grid grid) {
  __shared__ Scan::Storage storage;
  const Position at(grid);
  await_inputs();
  const uint32_t share = at.share(in, at.chunk * grid.chunk_rows, (at.chunk + 1) * grid.chunk_rows);
  const uint32_t total = Scan::run(storage, share, grid.lane_bits).total;
  if (at.group == 0 && at.col < in.cols) grid.totals[at.chunk * in.cols + at.col] = total;
}

__global__ void __launch_bounds__(kCumsumThreads)
    cumsum_kernel(CumsumJob job, ColumnSums::Grid grid) {
  __shared__ Scan::Storage storage[2];  // Using two in turn saves a barrier.
  const Position at(grid);
  const int64_t begin = at.chunk * grid.chunk_rows;
  const int64_t end = lesser(begin + grid.chunk_rows, job.in.rows);
  const int64_t last = at.col < job.in.cols ? end : 0;
  await_inputs();

  auto above = static_cast<uint32_t>(job.start);
  int turn = 0;
  for (int64_t step = begin; step < end; step += at.groups * kCumsumRun) {
    const int64_t first = step + at.group * kCumsumRun;
    uint32_t run[kCumsumRun];
#pragma unroll
    for (int i = 0; i < kCumsumRun; ++i) {
      run[i] = first + i < last ? row_of<uint32_t>(job.in, first + i)[at.col] : 0;
    }
    if (step == begin && at.chunk > 0) {
      const ConstMatrix totals(grid.totals, DType::kInt32, at.chunk, job.in.cols);
      above += Scan::run(storage[turn ^= 1], at.share(totals, 0, at.chunk), grid.lane_bits).total;
    }
#pragma unroll
    for (int i = 1; i < kCumsumRun; ++i) run[i] += run[i - 1];
    const Scan::Sums sums = Scan::run(storage[turn ^= 1], run[kCumsumRun - 1], grid.lane_bits);
#pragma unroll
    for (int i = 0; i < kCumsumRun; ++i) {
      if (first + i < last)
        row_of<uint32_t>(job.out, first + i)[at.col] = above + sums.before + run[i];
    }
    above += sums.total;
  }
}

}  // namespace

// A chunk has at least the rows that a block takes in one step.
ColumnSums::ColumnSums(Arena& arena, int64_t rows, int64_t cols)
    : totals_(arena.take<uint32_t>(
          lesser<int64_t>(kCumsumMaxChunks, rows / (kCumsumThreads / kWarp * kCumsumRun)) * cols)) {
}

void ColumnSums::run(const Cuda& device, const CumsumJob& job) const {
  const int64_t rows = job.in.rows;
  const int64_t cols = job.in.cols;
  const bool is_short = rows <= int64_t{kCumsumThreads / kCumsumNarrowLanes} * kCumsumRun * 2;
  const auto lanes = std::bit_ceil(
      static_cast<uint32_t>(lesser<int64_t>(cols, is_short ? kCumsumNarrowLanes : kWarp)));
  const int64_t strips = ceil_div(cols, lanes);
  const int64_t step = int64_t{kCumsumThreads / lanes} * kCumsumRun;
  const int64_t steps = ceil_div(rows, step);
  // A second step is cheaper than a second launch.
  const int64_t wanted =
      lesser<int64_t>(kCumsumMaxChunks, ceil_div(device_info().blocks_to_fill(), strips));
  const int64_t chunk_rows = step * ceil_div(steps, steps <= 2 ? 1 : wanted);
  const int64_t chunks = ceil_div(rows, chunk_rows);
  const Grid grid{std::countr_zero(lanes), static_cast<uint32_t>(strips),
                  static_cast<uint32_t>(chunks), chunk_rows, totals_};
  launch<total_kernel>(device, strips * (chunks - 1), kCumsumThreads, job.in, grid);
  launch<cumsum_kernel>(device, strips * chunks, kCumsumThreads, job, grid);
}

}  // namespace cuda

size_t backend::cumsum_bytes(const Cuda&, int64_t rows, int64_t cols) {
  return layout_bytes<cuda::ColumnSums>(rows, cols);
}

void backend::cumsum(const Cuda& device, const CumsumJob& job, Arena arena) {
  cuda::ColumnSums(arena, job.in.rows, job.in.cols).run(device, job);
}

}  // namespace tokenyard::detail
