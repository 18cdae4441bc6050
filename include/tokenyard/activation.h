#pragma once

#include <cstdint>
#include <limits>

namespace tokenyard {

/// An expert applies this between its two matrices. With a gate, it is kind(gate) * (up +
/// up_offset).
struct Activation {
  enum class Kind : uint8_t { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };
  enum class Layout : uint8_t {
    kHalves,       ///< all gate columns, then all up columns
    kInterleaved,  ///< gate in the even columns
    kUngated,      ///< kind(x) alone, without `limit` and `up_offset`
  };

  Kind kind = Kind::kSilu;
  Layout layout = Layout::kHalves;
  /// This makes silu g * sigmoid(alpha * g). The other kinds do not use it.
  double alpha = 1;
  /// This first clamps gate <= limit and |up| <= limit.
  double limit = std::numeric_limits<double>::infinity();
  double up_offset = 0;
};

}  // namespace tokenyard
