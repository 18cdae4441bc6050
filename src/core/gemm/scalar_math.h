// These are the elementary functions of Formulas and TokenLosses, for one value at a time.
#pragma once

#include <cmath>

#include "core/gemm/formulas.h"

namespace tokenyard::detail {

TOKENYARD_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

TOKENYARD_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + expf(-x));  // This is within 2 ulp, and needs no branch.
#else
  return 1 / (1 + expf(-x));
#endif
}

template <class S>
struct ScalarMath {
  using Value = S;
  using Scalar = S;

  TOKENYARD_INLINE static S sigmoid(S x) { return detail::sigmoid(x); }
  TOKENYARD_INLINE static S exp(S x) { return std::exp(x); }
  TOKENYARD_INLINE static S log(S x) { return std::log(x); }
  TOKENYARD_INLINE static S sqrt(S x) { return std::sqrt(x); }
  TOKENYARD_INLINE static S softplus(S x) {
    return (x > 0 ? x : 0) + std::log1p(std::exp(-std::abs(x)));
  }

  TOKENYARD_INLINE static void normal(S x, S& cdf, S& pdf) {
    cdf = (1 + std::erf(x * static_cast<S>(0.7071067811865476))) / 2;
    pdf = std::exp(x * x / -2) * static_cast<S>(0.3989422804014327);
  }
};

}  // namespace tokenyard::detail
