// A warp multiplies packed weights by a group's inputs, and dequantises them in registers.
//
// A lane loads whole runs of codes, and so another part of K than mma expects. It loads the same
// part of its input, so the sum is the same, and the codes can stay as they are stored.
#pragma once

#include <cstdint>

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/stream/mainloops.cuh"

namespace tokenyard::detail::cuda {

/// This holds a run of each of a lane's rows, on its way.
template <class Format, int kRows>
struct PackedStep {
  RunCodes<Format> codes[kRows];
  PendingScales<kRows> scales;
};

/// These are a lane's rows of a regular weight, which are eight apart.
template <class T, class Format, int kRows, Pairing kPairing = Pairing::kNeighbours>
class PackedRows {
 public:
  __device__ __forceinline__ PackedRows(const Operands<T>& in, int first_place)
      : packed_(in.job.linear.packed), scales_(packed_, in.expert) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      // The results of a row beyond the end are not used.
      const int32_t row = in.tile.output_or(first_place + 8 * r, 0);
      scale_rows_[r] = ExpertScales::of_row(packed_, row);
      codes_[r] = packed_.codes_of(in.expert, row);
      last_scales_[r] = kHasRowScales ? deferred_scale(packed_, in.expert, row) : 1;
    }
  }

  /// A lane beyond K loads the last run again, and scales it by 0.
  __device__ __forceinline__ void load(PackedStep<Format, kRows>& step, uint32_t run) const {
    run = lesser(run, runs() - 1);
#pragma unroll
    for (int r = 0; r < kRows; ++r) step.codes[r] = RunCodes<Format>::load(codes_[r], run);
    step.scales.template load<Format>(
        scales_, [&](int r) { return scale_rows_[r] + (run * kRun >> packed_.col_shift); });
  }

  /// This is like RunDequantizer's.
  template <class Visit>
  __device__ __forceinline__ void with_dequantizer(const PackedStep<Format, kRows>& step,
                                                   uint32_t run, Visit visit) const {
    RunDequantizer<T, Format, kRows, kPairing, true>(scales_.dtype, step.scales, run < runs())
        .with_dequantizer(visit);
  }

  /// This finishes a sum along the r-th row.
  [[nodiscard]] __device__ float scaled(float sum, int r) const {
    return kHasRowScales ? sum * last_scales_[r] : sum;
  }

 private:
  static constexpr bool kHasRowScales = Format::kInfo.has_row_scales;

  [[nodiscard]] __device__ uint32_t runs() const {
    return static_cast<uint32_t>(packed_.cols) / kRun;
  }

  const Packed& packed_;
  ExpertScales scales_;
  uint32_t scale_rows_[kRows];
  const uint8_t* codes_[kRows];
  float last_scales_[kRows];
};

/// This adds the products of two rows and an input, over eight of K.
template <class T>
__device__ __forceinline__ void multiply_vectors(float (&accumulators)[4], uint4 upper, uint4 lower,
                                                 uint4 input) {
  mma<T>(accumulators, {upper.x, lower.x, upper.y, lower.y}, input.x, input.y);
  mma<T>(accumulators, {upper.z, lower.z, upper.w, lower.w}, input.z, input.w);
}

/// Two warps take the steps of K by turns. A lane has Rows rows of weights, and keeps Ahead steps
/// of them in flight. Neither changes a result.
template <class T, class Format, int Rows, int Ahead>
struct PackedMainloop {
  static constexpr int kSplitK = 2;
  /// The registers for those loads allow so many.
  static constexpr int kBlocksPerSm = Rows * Ahead * RunCodes<Format>::kVectors > 4 ? 4 : 5;
  static constexpr int kOutputs = 8 * Rows * kStreamWarps / kSplitK;

  __device__ static void run(const Operands<T>& in, float (&out)[kSplitK][kGroupSlots][kOutputs]) {
    constexpr uint32_t kStep = 4 * kSplitK;  // It counts runs.
    const uint32_t runs = in.job.linear.packed.cols / kRun;
    // The results of a missing member are not used.
    const auto* x = reinterpret_cast<const uint4*>(in.input(in.slots[in.row] < 0 ? 0 : in.row));
    const int first_place = in.warp / kSplitK * 8 * Rows + in.row;
    const PackedRows<T, Format, Rows, kPairing> weights(in, first_place);
    PackedStep<Format, Rows> steps[Ahead];
    uint4 inputs[Ahead][kRun / 8];
    const auto load_inputs = [&](int i, uint32_t run) {
      const uint4* own = x + lesser(run, runs - 1) * (kRun / 8);
#pragma unroll
      for (int v = 0; v < kRun / 8; ++v) inputs[i][v] = own[v];
    };
    uint32_t first = in.warp % kSplitK * 4;
#pragma unroll
    for (int i = 0; i < Ahead; ++i) weights.load(steps[i], first + i * kStep + in.quarter);
    in.await_rows();
#pragma unroll
    for (int i = 0; i < Ahead; ++i) load_inputs(i, first + i * kStep + in.quarter);

    float accumulators[Rows / 2][4] = {};
#pragma unroll 1
    while (first < runs) {
#pragma unroll
      for (int i = 0; i < Ahead; ++i, first += kStep) {
        if (first >= runs) break;
        weights.with_dequantizer(steps[i], first + in.quarter, [&](auto dequantize) {
#pragma unroll
          for (int r = 0; r < Rows; r += 2)
            multiply(steps[i], r, dequantize, inputs[i], accumulators[r / 2]);
        });
        if (first + Ahead * kStep >= runs) continue;
        weights.load(steps[i], first + Ahead * kStep + in.quarter);
        load_inputs(i, first + Ahead * kStep + in.quarter);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i)
      out[in.warp % kSplitK][2 * in.quarter + i % 2][first_place + i / 2 * 8] =
          weights.scaled(accumulators[i / 4][i % 4], i / 2);
  }

 private:
  static constexpr Pairing kPairing = kQuickestPairing<Format>;

  /// This pairs eight inputs as their codes are paired. All of a lane's rows share the result.
  __device__ __forceinline__ static uint4 paired(uint4 in) {
    if (kPairing == Pairing::kNeighbours) return in;
    return {permute_bytes(in.x, in.z, 0x5410), permute_bytes(in.x, in.z, 0x7632),
            permute_bytes(in.y, in.w, 0x5410), permute_bytes(in.y, in.w, 0x7632)};
  }

  template <class Dequantize>
  __device__ __forceinline__ static void multiply(const PackedStep<Format, Rows>& step, int row,
                                                  Dequantize dequantize,
                                                  const uint4 (&inputs)[kRun / 8],
                                                  float (&accumulators)[4]) {
    uint4 a[2][kRun / 8];
#pragma unroll
    for (int r = 0; r < 2; ++r)
      dequantize(row + r, step.codes[row + r], [&](int v, uint4 vector) { a[r][v] = vector; });
#pragma unroll
    for (int v = 0; v < kRun / 8; ++v)
      multiply_vectors<T>(accumulators, a[0][v], a[1][v], paired(inputs[v]));
  }
};

}  // namespace tokenyard::detail::cuda
