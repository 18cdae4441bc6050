// These kernels pack weights. They are no part of running a layer.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/common/words.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;

/// A warp takes a block, and reads it twice. Extremes do not depend on the order of looking.
template <class Format>
__global__ void __launch_bounds__(kThreads) quantize_kernel(QuantizeJob job) {
  const int64_t block = grid_index() / kWarp;
  await_inputs();
  if (block >= job.num_blocks) return;
  const QuantizeJob::Place at = job.place(block);
  const auto reader = [&](int64_t row) {
    return [&job, row](int32_t col) { return static_cast<float>(float_at(job.weight, row, col)); };
  };
  // The bits of floats without a sign are in their order, and NaN's come after infinity's.
  uint32_t low = 0;
  uint32_t high = 0;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col + lane(); col < at.col + at.cols; col += kWarp) {
      const uint32_t bits = bits_of_float(reader(row)(col));
      low = greater(low, bits >> 31 != 0 ? bits & 0x7fffffff : 0);
      high = greater(high, bits >> 31 != 0 ? 0 : bits);
    }
  }
  const Scale scale = job.fit<Format>(at, -float_from_bits(warp_max(low)),
                                      float_from_bits(warp_max(high)), lane() == 0);
  constexpr int kPerByte = Format::kPerByte;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col + lane() * kPerByte; col < at.col + at.cols; col += kWarp * kPerByte)
      job.encode<Format>(row, col, scale, reader(row));
  }
}

/// A warp leaves the largest magnitude of a row where its scale will be.
__global__ void __launch_bounds__(kThreads) row_largest_kernel(QuantizeJob job) {
  const int64_t row = grid_index() / kWarp;
  await_inputs();
  if (row >= job.weight.rows) return;
  float largest = 0;
  for (int64_t col = lane(); col < job.weight.cols; col += kWarp)
    largest = fmaxf(largest, fabsf(static_cast<float>(float_at(job.weight, row, col))));
  largest = float_from_bits(warp_max(bits_of_float(largest)));
  if (lane() == 0) job.row_scale(row) = largest;
}

/// A warp turns those of an expert into its row scales.
template <class Format>
__global__ void __launch_bounds__(kWarp) row_scales_kernel(QuantizeJob job) {
  float* own = &job.row_scale(int64_t{blockIdx.x} * job.like.rows);
  await_inputs();
  float largest = 0;
  for (int32_t row = lane(); row < job.like.rows; row += kWarp) largest = fmaxf(largest, own[row]);
  const float scale = Format::fit_rows(float_from_bits(warp_max(bits_of_float(largest))));
  for (int32_t row = lane(); row < job.like.rows; row += kWarp) own[row] = scale;
}

}  // namespace
}  // namespace cuda

void backend::quantize(const Cuda& device, const QuantizeJob& job) {
  using namespace cuda;
  visit_format(job.like.format, [&]<class Format>(Format) {
    if constexpr (Format::kInfo.has_row_scales) {
      launch<row_largest_kernel>(device, ceil_div(job.weight.rows * kWarp, kThreads), kThreads,
                                 job);
      launch<row_scales_kernel<Format>>(device, job.weight.rows / job.like.rows, kWarp, job);
    }
    launch<quantize_kernel<Format>>(device, ceil_div(job.num_blocks * kWarp, kThreads), kThreads,
                                    job);
  });
}

}  // namespace tokenyard::detail
