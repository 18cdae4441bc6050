// These matrix views own nothing, and know their element type at run time.
#pragma once

#include <concepts>
#include <cstdint>

namespace tokenyard {

/// kByte stands for any other type: count its columns and stride in bytes.
enum class DType : uint8_t { kByte, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64 };

/// As a stride, this says that rows or experts follow each other without a gap. A stride of 0 makes
/// them all the same one.
constexpr int64_t kDense = INT64_MIN;

/// Element (r, c) lies `r * stride + c` elements after `data`.
template <class Void>
struct MatrixView {
  Void* data = nullptr;
  DType dtype = DType::kByte;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;

  constexpr MatrixView() = default;
  constexpr MatrixView(Void* base, DType type, int64_t height, int64_t width, int64_t row_stride)
      : data(base), dtype(type), rows(height), cols(width), stride(row_stride) {}

  /// This is a dense matrix.
  constexpr MatrixView(Void* base, DType type, int64_t height, int64_t width)
      : MatrixView(base, type, height, width, width) {}

  /// A writable view converts to a read-only one.
  template <std::same_as<void> Writable>
  constexpr MatrixView(const MatrixView<Writable>& other)
      : MatrixView(other.data, other.dtype, other.rows, other.cols, other.stride) {}
};

using Matrix = MatrixView<void>;
using ConstMatrix = MatrixView<const void>;

}  // namespace tokenyard
