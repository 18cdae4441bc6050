#pragma once

#include <cmath>

#include "core/common.h"

namespace tokenyard::detail {

TOKENYARD_INLINE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

TOKENYARD_INLINE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1, 1 + expf(-x));  // within 2 ulp, and without exact division's branch
#else
  return 1 / (1 + expf(-x));
#endif
}

}  // namespace tokenyard::detail
