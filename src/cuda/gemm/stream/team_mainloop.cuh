// A block multiplies packed weights by the inputs of several groups, dequantising them once.
//
// Each warp has rows of its own, and goes through all of K as in packed_mainloop.cuh. The inputs
// pass through shared memory, in the order in which lanes read them.
#pragma once

#include <cstdint>

#include "cuda/gemm/stream/packed_mainloop.cuh"
#include "cuda/ptx/tensor_cores.cuh"

namespace tokenyard::detail::cuda {

template <class T, class Format>
struct TeamMainloop {
  static constexpr int kGroups = kTeamGroups;
  static constexpr int kSplitK = 1;
  static constexpr int kRows = 4;
  /// So many steps of weights are in flight, in as many blocks as their registers allow.
  static constexpr int kAhead = RunCodes<Format>::kVectors == 1 ? 3 : 2;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kOutputs = 8 * kRows * kStreamWarps;

  static constexpr int kStages = 3;
  static constexpr int kVectors = kRun / 8;
  /// A stage is [vector of a run][group][lane], and the gap spreads its writes over the banks.
  static constexpr int kVectorStride = kGroups * kWarp + 2;
  static constexpr int kStageVectors = kVectors * kVectorStride;
  /// The accumulators take the stages' place at the end.
  static constexpr int kSharedBytes = kStages * kStageVectors * kVectorBytes;

  __device__ static void run(const Operands<T>& in, const SlotGroup (&team)[kGroups],
                             float (&out)[kGroups][kSplitK][kGroupSlots][kOutputs]) {
    static_assert(sizeof(out) <= kSharedBytes);
    const uint32_t runs = in.job.linear.packed.cols / kRun;
    const uint32_t num_steps = (runs + 3) / 4;
    const int first_place = in.warp * 8 * kRows + in.row;
    const PackedRows<T, Format, kRows> weights(in, first_place);
    PackedStep<Format, kRows> steps[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) weights.load(steps[i], 4 * i + in.quarter);

    int groups = 0;
    int32_t sources[kGroups];
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      const int32_t slot = team[g].slots[threadIdx.x / 16];
      sources[g] = slot < 0 ? -1 : slot / in.job.slots_per_row;
      groups += team[g].expert >= 0 ? 1 : 0;
    }
    uint4* const stages = shared_memory<uint4>();
    const auto copy_inputs = [&](uint32_t step, uint32_t stage) {
      const uint32_t vector = step * 16 + threadIdx.x % 16;
      const SharedAddress to =
          shared_address(stages + stage * kStageVectors + threadIdx.x % kVectors * kVectorStride +
                         threadIdx.x / kVectors);
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        const bool is_real = sources[g] >= 0 && vector < runs * kVectors;
        const T* from = row_of<T>(in.job.in, is_real ? sources[g] : 0) + (is_real ? vector * 8 : 0);
        if (g < groups && step < num_steps)
          copy_async(to + g * kWarp * kVectorBytes, from, is_real);
      }
      commit_copies();
    };
    await_inputs();
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i) copy_inputs(i, i);

    float accumulators[kGroups][kRows / 2][4] = {};
#pragma unroll 1
    for (uint32_t step = 0, stage = 0; step < num_steps;) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i, ++step) {
        if (step >= num_steps) break;
        await_copies<kStages - 2>();
        __syncthreads();
        copy_inputs(step + kStages - 1, stage == 0 ? kStages - 1 : stage - 1);
        const uint4* inputs = stages + stage * kStageVectors + threadIdx.x % kWarp;
        stage = stage + 1 == kStages ? 0 : stage + 1;
        weights.with_dequantizer(steps[i], 4 * step + in.quarter, [&](auto dequantize) {
          multiply(steps[i], dequantize, inputs, groups, accumulators);
        });
        if (step + kAhead < num_steps) weights.load(steps[i], 4 * (step + kAhead) + in.quarter);
      }
    }
    __syncthreads();
#pragma unroll
    for (int g = 0; g < kGroups; ++g) {
      if (g >= groups) break;
#pragma unroll
      for (int i = 0; i < 2 * kRows; ++i)
        out[g][0][2 * in.quarter + i % 2][first_place + i / 2 * 8] =
            weights.scaled(accumulators[g][i / 4][i % 4], i / 2);
    }
  }

 private:
  template <class Dequantize>
  __device__ __forceinline__ static void multiply(const PackedStep<Format, kRows>& step,
                                                  Dequantize dequantize, const uint4* inputs,
                                                  int groups,
                                                  float (&accumulators)[kGroups][kRows / 2][4]) {
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint4 a[kRows];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        dequantize(r, step.codes[r], [&](int place, uint4 vector) {
          if (place == v) a[r] = vector;
        });
      }
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        if (g > 0 && g >= groups) break;
        const uint4 b = inputs[v * kVectorStride + g * kWarp];
#pragma unroll
        for (int r = 0; r < kRows; r += 2)
          multiply_vectors<T>(accumulators[g][r / 2], a[r], a[r + 1], b);
      }
    }
  }
};

}  // namespace tokenyard::detail::cuda
