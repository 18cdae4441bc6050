// This file launches a streamed product, and the two small kernels that may come before it.
#include "core/backend.h"
#include "cuda/common/words.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/span.cuh"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

__global__ void __launch_bounds__(kGroupingThreads) group_kernel(StreamJob job) {
  list_in_block(job);
}

constexpr int kLowRankThreads = 256;

/// These are eight adjacent columns of a factor's row, from `col`, and zeros beyond its ends.
template <class F>
__device__ StoredSpan<F> factor_span(const ConstFactor& of, int32_t expert, int64_t row,
                                     int64_t col) {
  const int64_t count = row < of.rows ? of.cols - col : 0;
  const F* at = static_cast<const F*>(of.data) + place_in(of, expert, row, col);
  return StoredSpan<F>::load(at, count, of.col_stride);
}

/// A block makes kRows of `job.low`: a slot's input times so many rows of a, whose type is F. Their
/// number changes no result.
template <class T, class F, int kRows>
__global__ void __launch_bounds__(kLowRankThreads) low_rank_kernel(StreamJob job, uint32_t parts) {
  __shared__ float of_warps[kRows][kLowRankThreads / kWarp];
  const ConstFactor& a = job.linear.lora.a;
  const auto slot = static_cast<int32_t>(blockIdx.x / parts);
  const int64_t first_row = blockIdx.x % parts * kRows;
  if (job.is_first) await_inputs();
  const int32_t expert = job.expert(slot);
  const T* input = row_of<T>(job.in, slot / job.slots_per_row);
  float sums[kRows] = {};
  for (int64_t col = threadIdx.x * kSpan; expert >= 0 && col < a.cols;
       col += kLowRankThreads * kSpan) {
    StoredSpan<F> stored[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) stored[r] = factor_span<F>(a, expert, first_row + r, col);
    await_inputs();
    const auto x = Span<T>::load(input + col, a.cols - col);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto factors = Span<F>::of(stored[r]);
#pragma unroll
      for (int i = 0; i < kSpan; ++i)
        sums[r] = fmaf(static_cast<float>(factors.values[i]), x.values[i], sums[r]);
    }
  }
  await_inputs();
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const float sum = sum_of_lanes(sums[r]);
    if (lane() == 0) of_warps[r][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
  const int64_t row = first_row + threadIdx.x;
  if (threadIdx.x >= kRows || row >= a.rows) return;
  float total = 0;
  for (const float sum : of_warps[threadIdx.x]) total += sum;
  job.low[slot * a.rows + row] = job.linear.lora.scale * total;
}

/// A few slots need many blocks to keep enough loads in flight. Many slots need few, since starting
/// one takes longer than its work on a single row.
template <class T>
void launch_low_rank(const Cuda& device, const StreamJob& job) {
  constexpr int kManyRows = 8;
  const ConstFactor& a = job.linear.lora.a;
  if (a.rows == 0) return;
  visit_float(a.dtype, [&]<class F>(F) {
    const auto run = [&]<int kRows>(std::integral_constant<int, kRows>) {
      const auto parts = static_cast<uint32_t>(ceil_div(a.rows, kRows));
      launch<low_rank_kernel<T, F, kRows>>(device, int64_t{job.num_slots()} * parts,
                                           kLowRankThreads, job, parts);
    };
    job.num_slots() * a.rows > 4 * int64_t{device_info().multiprocessors}
        ? run(std::integral_constant<int, kManyRows>{})
        : run(std::integral_constant<int, 1>{});
  });
}

}  // namespace
}  // namespace cuda

void backend::stream(const Cuda& device, const StreamJob& job, Kernel kernel) {
  using namespace cuda;
  if (job.is_first && lists_groups(job) && kernel != Kernel::kWideTeamStream) {
    const int64_t threads = lesser<int64_t>(round_up(job.num_slots(), kWarp), kGroupingThreads);
    launch<group_kernel>(device, 1, static_cast<int>(threads), job);
  }
  visit_float(job.in.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) <= 4) launch_low_rank<T>(device, job);
    if constexpr (TOKENYARD_HAS_SM90 && sizeof(T) == 2) {
      if (kernel == Kernel::kWideTeamStream) {
        return visit_format(job.linear.packed.format, [&]<class Format>(Format) {
          wide_team_stream<T, Format>(device, job, kernel);
        });
      }
    }
    if constexpr (sizeof(T) == 2) {
      if (kernel == Kernel::kPackedStream || kernel == Kernel::kTeamStream) {
        return visit_format(job.linear.packed.format, [&]<class Format>(Format) {
          packed_stream<T, Format>(device, job, kernel);
        });
      }
    }
    if constexpr (sizeof(T) <= 4) return dense_stream<T>(device, job, kernel);
    lacks_form(kernel);
  });
}

}  // namespace tokenyard::detail
