// These describe low-rank adapters of expert weights.
#pragma once

#include <cstdint>

#include "tokenyard/matrix.h"

namespace tokenyard {

/// This is a matrix for each expert, of any float dtype. Strides are in elements, and may be any.
template <class Void>
struct FactorView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t expert_stride = kDense;
  int64_t row_stride = kDense;
  int64_t col_stride = 1;
};

using Factor = FactorView<void>;
using ConstFactor = FactorView<const void>;

/// An expert's weight acts as weight + scale * b a, which is never formed.
struct LoRA {
  ConstFactor a;  ///< [r, in]
  ConstFactor b;  ///< [out, r]
  float scale = 1;
};

}  // namespace tokenyard
