// These make the gradients of the biases and of the routing weights, which are sums in a fixed
// order.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/common/words.cuh"
#include "cuda/gemm/span.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// A block takes a strip of a tile's columns, and a thread sums a Span of it down the rows.
template <class T>
__global__ void __launch_bounds__(kTileRows) tile_sums_kernel(SegmentSumsJob job, uint32_t strips) {
  __shared__ int32_t sources[kTileRows];
  __shared__ Sum<T> weights[kTileRows];
  const Schedule& schedule = job.schedule;
  const auto tile = static_cast<int32_t>(blockIdx.x / strips);
  await_inputs();
  if (tile >= *schedule.num_tiles) return;
  const Segment segment = schedule.tiles[tile];
  const int32_t begin = segment.begin + (tile - segment.first_tile) * kTileRows;
  const int32_t own = begin + static_cast<int32_t>(threadIdx.x);
  const bool exists = own < segment.end;
  sources[threadIdx.x] = !exists ? -1 : job.gathers ? schedule.tokens[own] : own;
  weights[threadIdx.x] =
      exists && job.is_weighted ? static_cast<Sum<T>*>(schedule.weights)[own] : 1;
  __syncthreads();

  const int64_t col = (int64_t{blockIdx.x % strips} * kTileRows + threadIdx.x) * kSpan;
  if (col >= job.rows.cols) return;
  constexpr int kBatch = 4;
  Span<T> sum;
  for (int first = 0; first < lesser(segment.end - begin, kTileRows); first += kBatch) {
    Span<T> rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (const int32_t source = sources[first + i]; source >= 0)
        rows[i] = Span<T>::load(row_of<T>(job.rows, source) + col, job.rows.cols - col);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum.add(rows[i], weights[first + i]);
  }
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    if (col + i < job.rows.cols) row_of<Sum<T>>(job.tile_sums, tile)[col + i] = sum.values[i];
  }
}

/// A thread sums one column of an expert's tiles.
template <class T>
__global__ void __launch_bounds__(kIndexThreads) expert_sums_kernel(SegmentSumsJob job) {
  const int64_t expert = grid_index() / job.out.cols;
  const int64_t col = grid_index() % job.out.cols;
  await_inputs();
  if (expert >= job.out.rows) return;
  const Segment segment = job.schedule.segments[expert];
  Sum<T> sum = 0;
#pragma unroll 16
  for (int32_t i = 0; i < segment.tiles(); ++i)
    sum += row_of<Sum<T>>(job.tile_sums, segment.first_tile + i)[col];
  row_of<T>(job.out, expert)[col] = narrow<T>(sum);
}

/// 2^lane_bits adjacent lanes take a slot.
template <class T>
__global__ void __launch_bounds__(kIndexThreads)
    routing_gradient_kernel(RoutingGradientJob job, int lane_bits) {
  const int lanes = 1 << lane_bits;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const int32_t k = job.row_map.k;
  const bool exists = grid_index() >> lane_bits < int64_t{job.row_map.num_tokens} * k;
  const auto slot = static_cast<int32_t>(exists ? grid_index() >> lane_bits : 0);
  await_inputs();
  const int32_t row = exists ? job.row_map.own_row(slot) : -1;
  Sum<T> sum = 0;
  if (row >= 0) {
#pragma unroll 4
    for (int64_t i = lane; i < job.dots.cols; i += lanes) sum += row_of<Sum<T>>(job.dots, row)[i];
  }
  if (row >= 0 && job.bias.data != nullptr) {
    const T* grad = row_of<T>(job.grad, slot / k);
    const T* bias = row_of<T>(job.bias, job.expert(row));
#pragma unroll 2
    for (int64_t col = lane * kSpan; col < job.grad.cols; col += lanes * kSpan) {
      const auto a = Span<T>::load(grad + col, job.grad.cols - col);
      const auto b = Span<T>::load(bias + col, job.grad.cols - col);
#pragma unroll
      for (int i = 0; i < kSpan; ++i) sum += a.values[i] * b.values[i];
    }
  }
  sum = sum_of_lanes(sum, lanes);
  if (exists && lane == 0) set_float(job.out, slot / k, slot % k, sum);
}

}  // namespace
}  // namespace cuda

void backend::segment_sums(const Cuda& device, const SegmentSumsJob& job) {
  using namespace cuda;
  const int64_t strips = ceil_div(job.rows.cols, kTileRows * kSpan);
  visit_float(job.out.dtype, [&](auto type) {
    using T = decltype(type);
    launch<tile_sums_kernel<T>>(device, job.schedule.most_tiles * strips, kTileRows, job,
                                static_cast<uint32_t>(strips));
    launch<expert_sums_kernel<T>>(device, ceil_div(job.out.rows * job.out.cols, kIndexThreads),
                                  kIndexThreads, job);
  });
}

void backend::routing_gradient(const Cuda& device, const RoutingGradientJob& job) {
  using namespace cuda;
  const int lane_bits = job.bias.data != nullptr || job.dots.cols > 64 ? 5 : 2;
  visit_float(job.grad.dtype, [&](auto type) {
    launch<routing_gradient_kernel<decltype(type)>>(
        device, ceil_div(job.out.rows * job.out.cols << lane_bits, kIndexThreads), kIndexThreads,
        job, lane_bits);
  });
}

}  // namespace tokenyard::detail
