// These are the parts of the dense kernel that only FP8 products have.
//
// A stage is then one block of K. Its products start from zero, and are scaled and added in
// float32. The registers hold such partial sums for half a tile at a time.
#pragma once

#include "cuda/formats/e4m3_rows.cuh"
#include "cuda/formats/scales.cuh"
#include "cuda/gemm/sm90/dense/fragments.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

/// Each producer thread copies the scales of one row, and each warp converts those of its box of B.
class ScaleFeeder {
 public:
  ScaleFeeder() = default;

  /// `output` is the first of the warp's box.
  __device__ ScaleFeeder(const GemmJob& job, const GemmTile& tile, int32_t output)
      : expert_(tile.expert), output_(output) {
    const int32_t row = tile.begin + static_cast<int32_t>(threadIdx.x);
    const int32_t source = row < tile.end ? job.source(row) : -1;
    row_scales_ = source < 0 ? nullptr : row_of<float>(job.rounded_rows.scales, source);
  }

  __device__ __forceinline__ void feed(const State& state, const Packed& packed, int step,
                                       int warp) {
    const SharedAddress scales = scales_of(state);
    copy_word_async(scales + offsetof(StageScales, rows) + threadIdx.x * sizeof(float),
                    row_scales_ + step, row_scales_ != nullptr);
    if (step % kWarp == 0 && has_block_scales(packed)) {
      PendingScales<1> pending;
      pending.load<Fp8>(ExpertScales(packed, expert_), [&](int) {
        return ExpertScales::of_row(packed, output_) +
               ExpertScales::of_col(packed, (step + lane()) * kRoundedBlock);
      });
      pending.convert<Fp8>(packed.scales.dtype, box_scale_);
    }
    const float scale = shuffle(box_scale_[0].factor, step % kWarp);
    if (lane() == 0) shared_at<float>(scales + warp * sizeof(float)) = scale;
  }

 private:
  int32_t expert_ = 0;
  int32_t output_ = 0;
  const float* row_scales_ = nullptr;
  /// A lane has this for one of the next 32 steps.
  Scale box_scale_[1] = {{1}};
};

/// This multiplies all of K's stages, of which the first must be full. `warp` counts through both
/// consumers.
template <bool kGathers>
__device__ __forceinline__ void multiply_fp8(Accumulators& accumulators, State& state,
                                             int32_t size_k, int warp) {
  struct Scales {
    float4 boxes;
    float rows[2];
  };
  const auto open = [&](const State& full) {
    if (kGathers) fence_async_proxy();
    const StageScales& all = shared_at<StageScales>(scales_of(full));
    const int row = warp * kSubtileRows + lane() / 4;
    return Scales{all.boxes, {all.rows[row], all.rows[row + 8]}};
  };
  // The second warpgroup stays a stage behind, so one multiplies during the other's epilogue.
  if (warp >= kConsumerWarps / 2) state.first_is_done().wait(state.parity());
  Scales scales = open(state);
  float partial[kTileN / 4] = {};
  wgmma_wait(partial);
#pragma unroll 1
  for (int32_t left = size_k; left > 0; left -= kBox, state.advance()) {
    const uint64_t a = matrix_descriptor<kBoxBytes>(a_of(state) + warp / 4 * kBoxBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint64_t b = matrix_descriptor<kBoxBytes>(b_of(state), half * 2 * kBoxBytes);
      wgmma_fence();
      wgmma_e4m3<false>(partial, a, b);
#pragma unroll
      for (int k = 1; k < 4; ++k) wgmma_e4m3<true>(partial, a + 2 * k, b + 2 * k);
      wgmma_commit();
      const float boxes[] = {half == 0 ? scales.boxes.x : scales.boxes.z,
                             half == 0 ? scales.boxes.y : scales.boxes.w};
      float factors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) factors[i] = opaque(boxes[i / 2] * scales.rows[i % 2]);
      if (half == 1) {
        const State next = state.next_if(left > kBox);
        next.await_full();
        scales = open(next);
      }
      wgmma_wait(partial);
      if (half == 1) state.release<true>(), state.let_second_follow(warp);
      promote<kTileN / 4>(accumulators + half * kTileN / 4, partial,
                          [&](int i) { return factors[i / kPerBox * 2 + i / 2 % 2]; });
    }
  }
}

/// A weight's scales for whole rows are applied once, after all of K.
__device__ __forceinline__ void scale_outputs(Accumulators& accumulators, const GemmJob& job,
                                              const GemmTile& tile) {
  const Packed& packed = job.linear.packed;
  const GatedTile outputs = job.outputs_of(tile.col, kTileN);
  PendingScales<kTileN / kWarp> pending;
  pending.load<Fp8>(ExpertScales(packed, tile.expert), [&](int i) {
    return ExpertScales::of_row(packed, outputs.output(i * kWarp) + lane());
  });
  Scale scales[kTileN / kWarp];
  pending.convert<Fp8>(packed.scales.dtype, scales);
#pragma unroll
  for (int n = 0; n < kTileN / 4; ++n) {
    const float scale = shuffle(scales[n / 8].factor, n / 2 % 4 * 8 + lane() % 4 * 2 + n % 2);
    accumulators[n / 2 * 4 + n % 2] *= scale;
    accumulators[n / 2 * 4 + n % 2 + 2] *= scale;
  }
}

/// Two subtiles of the activation make a block of each of their rows.
template <class T>
struct RoundedBlock {
  Subtile subtiles[2];
  /// These belong to the lane's two rows.
  float scales[2];

  /// Only so many columns are real.
  __device__ __forceinline__ void find_scales(int32_t columns) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      uint32_t largest = 0;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        const uint32_t both = larger_magnitudes<T>(word(j, h), word(j, 2 + h));
        if (16 * j < columns) largest = larger_magnitudes<T>(largest, both);
      }
      largest = larger_magnitudes<T>(largest, shuffle_xor(largest, 1));
      largest = larger_magnitudes<T>(largest, shuffle_xor(largest, 2));
      largest = larger_magnitudes<T>(largest, largest >> 16);
      scales[h] = rounding_scale(fabsf(half_of<T>(largest, 0)));
    }
  }

  /// The codes take the room of one subtile.
  __device__ __forceinline__ void store(SharedAddress to) const {
    const float inverses[] = {quick_inverse(scales[0]), quick_inverse(scales[1])};
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int j = n / 4;
      const int h = n % 2;
      const uint32_t pair = word(j, n % 4);
      shared_at<uint16_t>(to + swizzled(lane() / 4, j) + h * 8 * kRowBytes + n / 2 % 2 * 8 +
                          lane() % 4 * 2) =
          static_cast<uint16_t>(
              to_e4m3_pair(half_of<T>(pair, 0) * inverses[h], half_of<T>(pair, 1) * inverses[h]));
    }
  }

 private:
  [[nodiscard]] __device__ uint32_t word(int fragment, int w) const {
    return subtiles[fragment / 4].fragments[fragment % 4].words[w];
  }
};

}  // namespace tokenyard::detail::cuda::sm90::dense
