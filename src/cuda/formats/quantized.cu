// Packs weights and unpacks them. Neither is part of running a layer.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/formats/decode.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnpackedPerThread = 8;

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
  constexpr int kPerByte = 8 / Format::kBits;
  for (int64_t row = at.row; row < at.row + at.rows; ++row) {
    for (int32_t col = at.col + lane * kPerByte; col < at.col + at.cols; col += kWarp * kPerByte)
      job.encode<Format>(row, col, scale, reader(row));
  }
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(Packed packed, Matrix out) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t across = ceil_div(out.cols, kUnpackedPerThread);
  const int64_t row = index / across;
  const auto col = static_cast<int32_t>(index % across * kUnpackedPerThread);
  await_inputs();
  if (row >= out.rows) return;
  packed.decode(row / packed.rows, static_cast<int32_t>(row % packed.rows), col,
                lesser(packed.cols - col, kUnpackedPerThread), Widen{},
                [&](int i, float value) { set_float(out, row, col + i, value); });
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

void backend::dequantize(const Cuda& device, const Packed& packed, const Matrix& out) {
  using namespace cuda;
  const int64_t threads = out.rows * ceil_div(out.cols, kUnpackedPerThread);
  launch<dequantize_kernel>(device, ceil_div(threads, kThreads), kThreads, packed, out);
}

}  // namespace tokenyard::detail
