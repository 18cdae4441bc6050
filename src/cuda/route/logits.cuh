// These are one token's logits, as a warp reads them. Lane i takes experts i, i + 32 and so on.
#pragma once

#include <cstdint>

#include "core/route/job.h"
#include "cuda/common/scalars.cuh"
#include "cuda/common/tuning.h"
#include "cuda/common/words.cuh"

namespace tokenyard::detail::cuda {

/// Each token has a warp. Small blocks spread a decoding step's few tokens over many
/// multiprocessors.
constexpr int kRouteThreads = 128;

/// A lane holds choices `lane` and `lane + 32`.
constexpr int kChoicesPerLane = kMaxRouteChoices / kWarp;

template <class T>
struct Logits {
  const T* row;
  int num_experts;
  int lane;

  __device__ Logits(const ConstMatrix& logits, int64_t token)
      : row(row_of<T>(logits, token)),
        num_experts(static_cast<int>(logits.cols)),
        lane(static_cast<int>(threadIdx.x % kWarp)) {}

  [[nodiscard]] __device__ float at(int expert) const {
    return static_cast<float>(widen(row[expert]));
  }

  /// This calls visit(expert, logit, bias) for this lane's experts, in order. `bias` may be absent.
  template <int kBatch, class Visit>
  __device__ void for_each(const ConstMatrix& bias, Visit visit) const {
#pragma unroll 1
    for (int first = lane; first < num_experts; first += kBatch * kWarp) {
      const auto expert = [&](int b) { return first + b * kWarp; };
      const auto exists = [&](int b) { return expert(b) < num_experts; };
      T loaded[kBatch];
      float biases[kBatch] = {};
#pragma unroll
      for (int b = 0; b < kBatch; ++b) loaded[b] = exists(b) ? row[expert(b)] : T{};
      if (bias.data != nullptr) load_floats(bias, biases, exists, expert);
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if (exists(b)) visit(expert(b), static_cast<float>(widen(loaded[b])), biases[b]);
      }
    }
  }

  [[nodiscard]] __device__ SoftmaxSums softmax_sums() const {
    float largest = -INFINITY;
    for_each<4>({}, [&](int, float logit, float) { largest = fmaxf(largest, logit); });
    largest = value_of(warp_max(key_of(largest)));
    float total = 0;
    for_each<4>({}, [&](int, float logit, float) { total += expf(logit - largest); });
    return {largest, sum_of_lanes(total)};
  }
};

}  // namespace tokenyard::detail::cuda
