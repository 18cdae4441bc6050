// This loader dequantises packed weights on their way into a stage. A stage keeps the weight's
// order, so its rows are the weight's outputs, whether those are the lines or K.
#pragma once

#include <cstdint>

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace tokenyard::detail::cuda::portable {

/// This is where a vector of a stage lies in the weight. A row of -1 is beyond the end.
struct WeightPlace {
  int32_t row;
  int32_t col;

  template <class Stage, class RunOfLine>
  __device__ static WeightPlace of(int stage_row, int stage_col, RunOfLine run_of_line) {
    const ColumnRun run = run_of_line(Stage::kIsKMajor ? stage_row : stage_col);
    const auto first = static_cast<int32_t>(run.first);
    if (Stage::kIsKMajor) return {run.count > 0 ? first : -1, stage_col};
    return {stage_row, first};
  }

  template <class Stage>
  __device__ void advance() {
    (Stage::kIsKMajor ? col : row) += Stage::kTileK;
  }
};

/// This serves regular weights and 16-bit values. A thread has one run of each step, and loads it
/// while the step before is multiplied.
template <class T, class Stage, int kThreads>
class RunLoader {
 public:
  struct Own {
    static constexpr int kCount = 1;
  };

  template <class RunOfLine>
  __device__ RunLoader(const Packed& packed, int32_t expert, RunOfLine run_of_line)
      : packed_(packed),
        expert_(expert),
        at_(WeightPlace::of<Stage>(stage_row(), stage_run() * kRun, run_of_line)) {
    load();
  }

  __device__ __forceinline__ void copy(int stage, int) const {
    if (Stage::kRows * kRuns < kThreads && stage_row() >= Stage::kRows) return;
    visit_format(packed_.format, [&](auto format) {
      using Format = decltype(format);
      RunCodes<Format> codes;
#pragma unroll
      for (int v = 0; v < codes.kVectors; ++v) codes.vectors[v] = codes_[v];
      RunDequantizer<T, Format, 1>(packed_.scales.dtype, scale_)
          .with_dequantizer([&](auto dequantize) {
            dequantize(0, codes, [&](int v, uint4 vector) {
              const int place = Stage::vector_at(stage_row(), stage_run() * kRun / 8 + v);
              *reinterpret_cast<uint4*>(shared_memory<char>() + stage + place) = vector;
            });
          });
    });
  }

  __device__ __forceinline__ void advance() {
    at_.advance<Stage>();
    load();
  }

 private:
  static constexpr int kRuns = Stage::kVectors * 8 / kRun;  // A row of the stage has so many.
  static_assert(sizeof(T) == 2 && Stage::kRows * kRuns <= kThreads &&
                Stage::kRows * kRuns % kWarp == 0);

  __device__ static int stage_row() { return static_cast<int>(threadIdx.x / kRuns); }
  __device__ static int stage_run() { return static_cast<int>(threadIdx.x % kRuns); }

  __device__ __forceinline__ void load() {
    // Beyond the end it repeats the last run, which meets zeros, or whose results are not used.
    const int32_t row = lesser(greater(at_.row, 0), packed_.rows - 1);
    const int32_t col = lesser(at_.col, packed_.cols - kRun);
    visit_format(packed_.format, [&](auto format) {
      using Format = decltype(format);
      const auto codes = RunCodes<Format>::load(packed_.codes_of(expert_, row), col / kRun);
#pragma unroll
      for (int v = 0; v < codes.kVectors; ++v) codes_[v] = codes.vectors[v];
      scale_.template load<Format>({packed_, expert_}, [&](int) {
        return ExpertScales::of_row(packed_, row) + ExpertScales::of_col(packed_, col);
      });
      if (Format::kInfo.has_row_scales) scale_.set_row_scale(0, packed_.row_scale(expert_, row));
    });
  }

  const Packed& packed_;
  int32_t expert_;
  WeightPlace at_;
  uint4 codes_[kRun / kVectorBytes];  // A code takes at most a byte.
  PendingScales<1> scale_;
};

}  // namespace tokenyard::detail::cuda::portable
