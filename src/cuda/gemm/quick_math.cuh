#pragma once

#include <type_traits>

#include "core/gemm/scalar_math.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// These are within about 1e-6, in a third of the instructions. That is far below a 16-bit
/// rounding, and tensor cores stand idle while an epilogue runs.
struct QuickMath {
  using Value = float;
  using Scalar = float;

  static constexpr float kLog2E = 1.44269504F;

  __device__ static float sigmoid(float x) { return quick_inverse(1 + quick_exp2(x * -kLog2E)); }

  /// This is Abramowitz and Stegun's formula 7.1.26.
  __device__ static void normal(float x, float& cdf, float& pdf) {
    const float bell = quick_exp2(x * x * (-kLog2E / 2));
    const float t = quick_inverse(1 + fabsf(x) * (0.3275911F * 0.70710678F));
    const float series =
        (((1.061405429F * t - 1.453152027F) * t + 1.421413741F) * t - 0.284496736F) * t +
        0.254829592F;
    const float tail = 0.5F * bell * t * series;
    cdf = x > 0 ? 1 - tail : tail;
    pdf = bell * 0.39894228F;
  }
};

/// The formulas for results that are rounded to T.
template <class T>
using FormulasFor = Formulas<std::conditional_t<sizeof(T) == 2, QuickMath, ScalarMath<Sum<T>>>>;

}  // namespace tokenyard::detail::cuda
