// This kernel packs weights. It is no part of running a layer.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/tuning.h"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;

/// A warp takes a block, and reads it twice. Extremes do not depend on the order of looking.
template <class Format>
__global__ void __launch_bounds__(kThreads) quantize_kernel(QuantizeJob job) {
  const int64_t block = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kWarp;
  await_inputs();
  if (block >= job.num_blocks) return;
  const QuantizeJob::Place at = job.place(block);
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const auto reader = [&](int64_t row) {
    return [&job, row](int32_t col) { return static_cast<float>(float_at(job.weight, row, col)); };
  };
  // The bits of floats without a sign are in their order, and NaN's come after infinity's.
  uint32_t low = 0;
  uint32_t high = 0;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col + lane; col < at.col + at.cols; col += kWarp) {
      const uint32_t bits = bits_of_float(reader(row)(col));
      low = greater(low, bits >> 31 != 0 ? bits & 0x7fffffff : 0);
      high = greater(high, bits >> 31 != 0 ? 0 : bits);
    }
  }
  const Scale scale =
      QuantizeJob::fit<Format>(-float_from_bits(warp_max(low)), float_from_bits(warp_max(high)));
  if (lane == 0) job.store<Format>(at, scale);
  constexpr int kPerByte = Format::kPerByte;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col + lane * kPerByte; col < at.col + at.cols; col += kWarp * kPerByte)
      job.encode<Format>(row, col, scale, reader(row));
  }
}

}  // namespace
}  // namespace cuda

void backend::quantize(const Cuda& device, const QuantizeJob& job) {
  using namespace cuda;
  visit_format(job.like.format, [&](auto format) {
    launch<quantize_kernel<decltype(format)>>(device, ceil_div(job.num_blocks * kWarp, kThreads),
                                              kThreads, job);
  });
}

}  // namespace tokenyard::detail
