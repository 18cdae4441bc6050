// A warp multiplies packed weights by a group's inputs, and decodes them in registers.
//
// A lane loads whole runs of codes, and so other depths than mma expects. It loads the same depths
// of its input, so the sum is the same, and the codes can stay as they are stored.
#pragma once

#include <cstdint>

#include "cuda/formats/decode.cuh"
#include "cuda/gemm/stream/warp_sums.cuh"

namespace tokenyard::detail::cuda {

/// For regular weights. Two warps take the steps of the depth by turns. A lane has Rows rows of
/// weights, and keeps Ahead steps of them in flight. Neither changes a result.
template <class T, class Format, int Rows, int Ahead>
struct PackedSums {
  static constexpr int kShares = 2;
  /// As many as the registers for those loads allow.
  static constexpr int kBlocksPerSm = Rows * Ahead * Format::kBits > 16 ? 4 : 5;
  static constexpr int kOutputs = 8 * Rows * kStreamWarps / kShares;

  __device__ static void run(const Operands<T>& in, float (&out)[kShares][kGroupSlots][kOutputs]) {
    constexpr uint32_t kStep = 4 * kShares;  // in runs
    const Packed& packed = in.job.linear.packed;
    const uint32_t runs = packed.cols / kRun;
    // The sums of a missing member, and of a row beyond the end, are not used.
    const auto* x = reinterpret_cast<const uint4*>(in.input(in.slots[in.row] < 0 ? 0 : in.row));
    const int first_place = in.warp / kShares * 8 * Rows + in.row;
    const ExpertScales scales(packed, in.expert);
    uint32_t scale_rows[Rows];
    const uint8_t* codes[Rows];
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const auto row = static_cast<int32_t>(greater<int64_t>(in.tile.output(first_place + 8 * r), 0));
      scale_rows[r] = ExpertScales::of_row(packed, row);
      codes[r] = packed.codes_of(in.expert, row);
    }

    // A lane beyond the depth loads the last run again, and scales it by 0.
    const auto load_weights = [&](Step& step, uint32_t first) {
      const uint32_t run = lesser(first + in.quarter, runs - 1);
#pragma unroll
      for (int r = 0; r < Rows; ++r) step.codes[r] = RunCodes<Format>::load(codes[r], run);
      step.scales.template load<Format>(scales, [&](int r) { return scale_rows[r] + (run * kRun >> packed.col_shift); });
    };
    const auto load_inputs = [&](Step& step, uint32_t first) {
      const uint4* own = x + lesser(first + in.quarter, runs - 1) * (kRun / 8);
#pragma unroll
      for (int v = 0; v < kRun / 8; ++v) step.inputs[v] = own[v];
    };
    Step steps[Ahead];
    uint32_t first = in.warp % kShares * 4;
#pragma unroll
    for (int i = 0; i < Ahead; ++i) load_weights(steps[i], first + i * kStep);
    await_inputs();
#pragma unroll
    for (int i = 0; i < Ahead; ++i) load_inputs(steps[i], first + i * kStep);

    float sums[Rows / 2][4] = {};
#pragma unroll 1
    while (first < runs) {
#pragma unroll
      for (int i = 0; i < Ahead; ++i, first += kStep) {
        if (first >= runs) break;
        Step& step = steps[i];
        RunDecoder<T, Format, Rows>(scales.dtype, step.scales, first + in.quarter < runs).with_decode([&](auto decode) {
#pragma unroll
          for (int r = 0; r < Rows; r += 2) multiply(step, r, decode, sums[r / 2]);
        });
        if (first + Ahead * kStep >= runs) continue;
        load_weights(step, first + Ahead * kStep);
        load_inputs(step, first + Ahead * kStep);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i)
      out[in.warp % kShares][2 * in.quarter + i % 2][first_place + i / 2 * 8] = sums[i / 4][i % 4];
  }

 private:
  struct Step {
    RunCodes<Format> codes[Rows];
    PendingScales<Rows> scales;
    uint4 inputs[kRun / 8];
  };

  template <class Decode>
  __device__ __forceinline__ static void multiply(const Step& step, int row, Decode decode,
                                                  float (&sums)[4]) {
    uint4 a[2][kRun / 8];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      decode(row + r, step.codes[row + r],
                    [&](int v, uint4 vector) { a[r][v] = vector; });
    }
#pragma unroll
    for (int v = 0; v < kRun / 8; ++v) {
      const uint4& b = step.inputs[v];
      mma<T>(sums, {a[0][v].x, a[1][v].x, a[0][v].y, a[1][v].y}, b.x, b.y);
      mma<T>(sums, {a[0][v].z, a[1][v].z, a[0][v].w, a[1][v].w}, b.z, b.w);
    }
  }
};

}  // namespace tokenyard::detail::cuda
