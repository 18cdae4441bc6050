// This quantises tokens to FP8 on their way to the experts.
#pragma once

#include <cstdint>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"

namespace tokenyard {

struct Fp8Options {
  /// So many columns share a scale: 32 or 128. A row's last block may be short.
  int64_t block = 128;
  /// This rounds each scale up to a power of two.
  bool power_of_two = false;
};

/// This is `dispatch`, with each token quantised once. A block's scale is max(amax, 1e-4) / 448,
/// and a code is x * (1 / scale) in float32, rounded to the nearest even e4m3 and saturated.
/// Padding rows are those of a token of zeros. A NaN or infinity makes its own block's scale the
/// same.
///
/// `rows` is [R, H] of DType::kByte. `scales` is float32 [ceil(H / block), R]: a row's scales run
/// down a column, as block-scaled GEMMs read them. All devices give the same codes.
void dispatch_fp8(const Device& device, ConstMatrix x, const Plan& plan, Matrix rows, Matrix scales,
                  const Fp8Options& options = {});

}  // namespace tokenyard
