// These kernels write the values of some packed experts. A thread takes eight columns.
#include "core/backend.h"
#include "core/choice/choice.h"
#include "cuda/common/scalars.cuh"
#include "cuda/formats/dequantize.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 8;
constexpr int kRegularRows = 8;

/// A thread's first value is in this row and column of the job's `place`-th expert.
struct Position {
  int32_t place;
  int32_t row;
  int32_t col;

  __device__ Position(const Packed& packed, uint32_t blocks_per_expert, int rows) {
    const uint64_t index = uint64_t{blockIdx.x % blocks_per_expert} * kThreads + threadIdx.x;
    const uint32_t vectors = (packed.cols + kColumns - 1) / kColumns;
    place = static_cast<int32_t>(blockIdx.x / blocks_per_expert);
    row = static_cast<int32_t>(index / vectors * rows);
    col = static_cast<int32_t>(index % vectors * kColumns);
  }
};

/// Block 0 also lists the tiles. This returns whether the block has values to write.
__device__ bool begin(const DequantizeJob& job, const Position& at) {
  await_inputs();
  if (blockIdx.x == 0) job.experts.list_tiles(static_cast<int32_t>(threadIdx.x), kThreads);
  return !job.experts.skips(job.experts.first + at.place);
}

/// This serves any shape, block and dtype.
__global__ void __launch_bounds__(kThreads)
    plain_kernel(DequantizeJob job, uint32_t blocks_per_expert) {
  const Packed& packed = job.packed;
  const Position at(packed, blocks_per_expert, 1);
  if (!begin(job, at) || at.row >= packed.rows) return;
  const int64_t row = int64_t{at.place} * packed.rows + at.row;
  packed.dequantize(job.experts.first + at.place, at.row, at.col,
                    lesser(packed.cols - at.col, kColumns), Widen{},
                    [&](int i, float value) { set_float(job.out, row, at.col + i, value); });
  const int64_t end = job.pads ? lesser<int64_t>(at.col + kColumns, job.out.stride) : 0;
  for (int64_t col = packed.cols; col < end; ++col) set_float(job.out, row, col, 0.F);
}

/// A lane writes one vector in each of several rows, so a warp's stores are whole lines.
template <class T, class Format>
__global__ void __launch_bounds__(kThreads)
    regular_kernel(DequantizeJob job, uint32_t blocks_per_expert) {
  const Packed& packed = job.packed;
  const Position at(packed, blocks_per_expert, kRegularRows);
  if (!begin(job, at)) return;
  const int32_t expert = job.experts.first + at.place;

  // The vector stands at the head of a run, whose other values are never computed.
  RunCodes<Format> codes[kRegularRows];
#pragma unroll
  for (int r = 0; r < kRegularRows; ++r) {
    const auto* words = reinterpret_cast<const uint32_t*>(
        packed.codes_of(expert, lesser(at.row + r, packed.rows - 1)) + at.col / Format::kPerByte);
    codes[r].vectors[0].x = load_global(words);
    if (Format::kPerWord < kColumns) codes[r].vectors[0].y = load_global(words + 1);
  }
  const ExpertScales own(packed, expert);
  PendingScales<kRegularRows> scales;
  scales.template load<Format>(own, [&](int r) {
    return ExpertScales::of_row(packed, at.row + r) + ExpertScales::of_col(packed, at.col);
  });
#pragma unroll
  for (int r = 0; r < kRegularRows && kHasTwoScales<Format>; ++r) {
    if (at.col % kRun >= kRun / 2) scales.skip_first_scale(r);
    scales.set_row_scale(r, packed.row_scale(expert, at.row + r));
  }
  RunDequantizer<T, Format, kRegularRows>(own.dtype, scales).with_dequantizer([&](auto dequantize) {
#pragma unroll
    for (int r = 0; r < kRegularRows; ++r) {
      T* out = row_of<T>(job.out, int64_t{at.place} * packed.rows + at.row + r) + at.col;
      dequantize(r, codes[r], [&](int v, uint4 vector) {
        if (v == 0 && at.row + r < packed.rows) *reinterpret_cast<uint4*>(out) = vector;
      });
    }
  });
}

template <auto Kernel>
void launch_on_experts(const Cuda& device, const DequantizeJob& job, int rows) {
  const Packed& packed = job.packed;
  const int64_t blocks =
      ceil_div(ceil_div(packed.rows, rows) * ceil_div(packed.cols, kColumns), kThreads);
  launch<Kernel>(device, blocks * (job.out.rows / packed.rows), kThreads, job,
                 static_cast<uint32_t>(blocks));
}

}  // namespace
}  // namespace cuda

void backend::dequantize(const Cuda& device, const DequantizeJob& job) {
  using namespace cuda;
  visit_float(job.out.dtype, [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      if (job.packed.is_regular && is_aligned(job.out)) {
        return visit_format(job.packed.format, [&]<class Format>(Format) {
          launch_on_experts<regular_kernel<T, Format>>(device, job, kRegularRows);
        });
      }
    }
    launch_on_experts<plain_kernel>(device, job, 1);
  });
}

}  // namespace tokenyard::detail
