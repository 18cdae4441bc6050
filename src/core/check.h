#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <stdexcept>
#include <string_view>

#include "core/arena.h"
#include "core/plan/jobs.h"
#include "tokenyard/activation.h"
#include "tokenyard/detail/error.h"
#include "tokenyard/plan.h"

namespace tokenyard::detail {

constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

/// This is PyTorch's name, and is empty for a value that is no DType.
std::string_view name_of(DType dtype);

/// This replaces kDense by its value. An overflow gives a negative stride, which checks refuse.
inline int64_t stride_or_dense(int64_t stride, int64_t count, int64_t inner_stride) {
  if (stride != kDense) return stride;
  return __builtin_mul_overflow(count, inner_stride, &stride) ? -1 : stride;
}

/// A Check tests the arguments of one operation, and throws std::invalid_argument.
class Check {
 public:
  using Name = std::string_view;

  explicit constexpr Check(Name op) : op_(op) {}

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw std::invalid_argument(message(op_, parts...));
  }

  /// This returns `value`, which must lie in [low, high].
  int32_t range(Name name, int64_t value, int64_t low = 0, int64_t high = kMaxIndex) const;
  /// This returns num_tokens * k.
  int32_t slots(int64_t num_tokens, int64_t k) const;

  void input(Name name, const ConstMatrix& matrix) const;
  void output(Name name, const ConstMatrix& matrix) const;
  void floats(Name name, const ConstMatrix& matrix) const;
  void integers(Name name, const ConstMatrix& matrix) const;
  void dtype(Name name, const ConstMatrix& matrix, DType expected) const;
  /// `what` explains the expected shape, as in "one per slot".
  void shape(Name name, const ConstMatrix& matrix, int64_t rows, int64_t cols, Name what) const;
  // These two check the shape too.
  void floats(Name name, const ConstMatrix& matrix, int64_t rows, int64_t cols, Name what) const {
    floats(name, matrix), shape(name, matrix, rows, cols, what);
  }
  void integers(Name name, const ConstMatrix& matrix, int64_t rows, int64_t cols, Name what) const {
    integers(name, matrix), shape(name, matrix, rows, cols, what);
  }
  /// This checks a result's strides, dtype and shape, and returns it.
  Matrix result(Name name, const Matrix& out, DType type, int64_t rows, int64_t cols,
                Name what) const;
  void apart(Name name, const ConstMatrix& a, Name other, const ConstMatrix& b) const;
  void array(Name name, std::span<const int32_t> values, int64_t size) const;
  void buffer(Name name, std::span<const std::byte> memory, size_t needed) const;

  /// This returns the width that `activation` makes of `up_width` columns.
  int64_t width(const Activation& activation, int64_t up_width) const;

  [[nodiscard]] RowMap row_map(const Plan& plan) const;
  [[nodiscard]] Arena scratch(Scratch memory, size_t needed) const;

 private:
  Name op_;
};

}  // namespace tokenyard::detail
