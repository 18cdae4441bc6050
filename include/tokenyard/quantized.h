// These describe expert weights in 8 or 4 bits, laid out as checkpoints publish them.
#pragma once

#include <cstdint>
#include <optional>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard {

enum class WeightFormat : uint8_t {
  kFp8,    ///< e4m3 codes times float or e8m0 scales
  kMxfp4,  ///< e2m1 codes times e8m0 scales
  kInt4,   ///< (code - zero) times float scales
  kNvfp4,  ///< e2m1 codes times the product of e4m3 scales and row scales
  kInt8,   ///< signed codes times float scales
};

/// So many outputs and inputs share a scale. The last block each way may be short.
struct WeightBlock {
  int64_t outputs = 1;
  int64_t inputs = 32;
};

/// These are e matrices of [out, in]. A value is its code times its scale, rounded to float32 and
/// then to the dtype in which it is used.
struct QuantizedWeight {
  WeightFormat format;
  /// These are expert 0's bytes: [out, in], or [out, in / 2] with the low nibble first.
  ConstMatrix codes;
  /// This counts the bytes from one expert's codes to the next.
  int64_t expert_stride = kDense;
  /// These are [E * blocks down, blocks across]. In nvfp4, they are e4m3 bytes. Other
  /// bytes are e8m0: 2^(byte - 127), and NaN for 255.
  ConstMatrix scales;
  /// For int4, these are bytes with the shape and stride of `scales`, whose low nibbles are the
  /// zeros. Without them every zero is 8.
  std::optional<ConstMatrix> zeros = std::nullopt;
  /// The fast kernels need {1, 16} for nvfp4.
  WeightBlock block = {};
  /// For nvfp4, these are [E, out] in float32. Without them every row scale is 1.
  std::optional<ConstMatrix> row_scales = std::nullopt;
};

struct QuantizeOutputs {
  /// These are [E * out, bytes of a row].
  Matrix codes;
  /// These are as in QuantizedWeight: float32 for fp8, bfloat16 for integers, and else bytes.
  Matrix scales;
  /// Only int4 has these, and it needs them.
  std::optional<Matrix> zeros = std::nullopt;
  /// Only nvfp4 has these, and it needs them.
  std::optional<Matrix> row_scales = std::nullopt;
};

/// This gives each block of `weight`, [E * out, in], a scale that fits it, and each value its
/// nearest code. A block with NaN or infinity gets a scale of NaN. All devices give the same bytes.
void quantize(const Device& device, ConstMatrix weight, int64_t num_experts, WeightFormat format,
              WeightBlock block, const QuantizeOutputs& out);

/// This writes the values as [E * out, in] floats.
void dequantize(const Device& device, const QuantizedWeight& weight, int64_t num_experts,
                Matrix out);

}  // namespace tokenyard
