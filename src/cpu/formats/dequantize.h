#pragma once

#include <cstdint>

#include "core/formats/packed.h"
#include "cpu/runtime/isa.h"

namespace tokenyard::detail::cpu {

/// This reads one expert of a packed weight.
class Dequantizer {
 public:
  Dequantizer(const Isa& isa, const Packed& packed, int64_t expert);

  /// This gives some values of one row, rounded to `dtype`, which is not float64.
  void dequantize(int32_t row, int32_t col, int count, DType dtype, void* out) const;

  /// So many of the first columns are whole runs, with their scales as the format expects them.
  [[nodiscard]] int32_t quick_cols() const;
  /// The stream kernel takes so many of the first columns.
  [[nodiscard]] int32_t streamed_cols() const;
  [[nodiscard]] const simd::PackedArgs& args() const { return args_; }

 private:
  const Isa& isa_;
  const Packed& packed_;
  simd::PackedArgs args_;
};

}  // namespace tokenyard::detail::cpu
