#pragma once

#include <cstdint>
#include <optional>

#include "core/gemm/linear.h"
#include "cpu/formats/dequantize.h"

namespace tokenyard::detail::cpu {

/// These are some adjacent rows or columns.
struct Span {
  int64_t first = 0;
  int count = 0;

  /// This takes up to `most` of them from the `skipped`-th on.
  [[nodiscard]] Span part(int64_t skipped, int most) const {
    return {first + skipped,
            static_cast<int>(lesser<int64_t>(greater<int64_t>(count - skipped, 0), most))};
  }
};

/// This is one side of a product, by its stored rows: a matrix, rows gathered from one, or packed
/// weights.
class Operand {
 public:
  /// `sources`, if given, has each row's place in `rows`, or -1 for a row of zeros.
  Operand(const ConstMatrix& rows, const int32_t* sources) : matrix_(rows), sources_(sources) {}

  Operand(const Isa& isa, const Linear& linear, int32_t expert)
      : matrix_(linear.packed.is_present ? linear.weight : linear.of(expert)),
        codes_per_byte_(linear.packed.codes_per_byte) {
    if (linear.packed.is_present) dequantizer_.emplace(isa, linear.packed, expert);
  }

  /// This gives some values of a row, where they lie or else in `buffer`. Null stands for zeros.
  [[nodiscard]] const void* values(int64_t row, Span cols, void* buffer) const {
    if (dequantizer_) {
      dequantizer_->dequantize(static_cast<int32_t>(row), static_cast<int32_t>(cols.first),
                               cols.count, matrix_.dtype, buffer);
      return buffer;
    }
    const int64_t source = sources_ != nullptr ? sources_[row] : row;
    return source < 0 ? nullptr : address_of(matrix_, source, cols.first);
  }

  [[nodiscard]] bool is_packed() const { return dequantizer_.has_value(); }
  [[nodiscard]] bool is_gathered() const { return sources_ != nullptr; }

  /// The memory behind some values, unless they are gathered.
  [[nodiscard]] simd::Region region(Span rows, Span cols) const {
    if (is_gathered() || rows.count == 0 || cols.count == 0) return {};
    if (dequantizer_) {
      const simd::PackedArgs& packed = dequantizer_->args();
      return {packed.codes + rows.first * packed.stride + cols.first / codes_per_byte_,
              packed.stride, rows.count, cols.count / codes_per_byte_};
    }
    const auto size = static_cast<int>(size_of(matrix_.dtype));
    return {address_of(matrix_, rows.first, cols.first), matrix_.stride * size, rows.count,
            cols.count * size};
  }

 private:
  ConstMatrix matrix_;
  const int32_t* sources_ = nullptr;
  std::optional<Dequantizer> dequantizer_;
  int codes_per_byte_ = 1;
};

}  // namespace tokenyard::detail::cpu
