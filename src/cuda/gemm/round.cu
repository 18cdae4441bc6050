// This kernel rounds the rows of an FP8 product. A block takes one tile of rows and one block of
// columns, which eight neighbouring threads share.
//
// If the job has a weight, its rows' scales are first multiplied into their columns.
#include "cuda/formats/e4m3_rows.cuh"
#include "cuda/formats/scales.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesOfRow = kRoundedBlock / kCodes;
constexpr int kRowsAtOnce = kThreads / kLanesOfRow;
constexpr int kRounds = kTileRows / kRowsAtOnce;

template <class T, bool kAligned, bool kFolds>
__global__ void __launch_bounds__(kThreads) round_kernel(GemmJob job) {
  const auto& [codes, scales] = job.rounded_out;
  const auto tile = static_cast<int32_t>(blockIdx.x / static_cast<uint32_t>(scales.cols));
  const auto block = static_cast<int32_t>(blockIdx.x % static_cast<uint32_t>(scales.cols));
  const auto col = static_cast<int32_t>(block * kRoundedBlock + threadIdx.x % kLanesOfRow * kCodes);
  await_inputs();
  if (kFolds && tile >= *job.schedule.num_tiles) return;
  const Segment segment =
      kFolds ? job.schedule.tiles[tile] : Segment{0, 0, static_cast<int32_t>(codes.rows), 0};
  const int32_t first_row = segment.begin + (tile - segment.first_tile) * kTileRows +
                            static_cast<int32_t>(threadIdx.x / kLanesOfRow);

  int32_t sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int32_t row = first_row + i * kRowsAtOnce;
    sources[i] = row < segment.end ? job.source(row) : -1;
  }
  float values[kRounds][kCodes];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    load_columns<T, kAligned>(row_of<T>(job.rows, greater(sources[i], 0)), col,
                              sources[i] < 0 ? 0 : codes.cols, values[i]);
  }
  if constexpr (kFolds) {
    const Packed& packed = job.linear.packed;
    PendingScales<kCodes> pending;
    pending.load<Fp8>(ExpertScales(packed, segment.expert),
                      [&](int i) { return ExpertScales::of_row(packed, col + i); });
    Scale folded[kCodes];
    pending.convert<Fp8>(packed.scales.dtype, folded);
#pragma unroll
    for (int i = 0; i < kRounds * kCodes; ++i)
      values[i / kCodes][i % kCodes] *= folded[i % kCodes].factor;
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const float scale = rounding_scale(float_from_bits(largest_of_block(values[i], kRoundedBlock)));
    const int32_t row = first_row + i * kRowsAtOnce;
    if (row >= segment.end || col >= codes.cols) continue;
    *reinterpret_cast<uint4*>(row_of<uint8_t>(codes, row) + col) =
        encode(values[i], quick_inverse(scale));
    if (threadIdx.x % kLanesOfRow == 0) row_of<float>(scales, row)[block] = scale;
  }
}

}  // namespace

void round_rows(const Cuda& device, const GemmJob& job) {
  const Matrix& scales = job.rounded_out.scales;
  const bool folds = job.linear.packed.is_present;
  const int64_t blocks =
      (folds ? job.schedule.most_tiles : ceil_div(scales.rows, kTileRows)) * scales.cols;
  visit_float(job.dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      return visit_alignment({job.rows}, [&]<class Aligned>(Aligned) {
        folds ? launch<round_kernel<T, Aligned::value, true>>(device, blocks, kThreads, job)
              : launch<round_kernel<T, Aligned::value, false>>(device, blocks, kThreads, job);
      });
    }
    lacks_form(Kernel::kRound);
  });
}

}  // namespace tokenyard::detail::cuda
