// This is how a thread of a row kernel loads, converts and stores its 16 bytes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "core/common.h"
#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

constexpr int kVectorBytes = sizeof(uint4);

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

/// L2 reads this much from DRAM before it can take a write to part of it.
constexpr int kSectorBytes = 32;

/// This says whether every row is a whole number of aligned units, as the absent matrix's are.
TOKENYARD_INLINE bool has_rows_of(int unit_bytes, const ConstMatrix& matrix) {
  const auto lengths = static_cast<uintptr_t>(matrix.cols | (matrix.rows > 1 ? matrix.stride : 0));
  const uintptr_t bytes = lengths * size_of(matrix.dtype);
  return (reinterpret_cast<uintptr_t>(matrix.data) | bytes) % unit_bytes == 0;
}

TOKENYARD_INLINE bool is_vectorised(const ConstMatrix& matrix) {
  return has_rows_of(kVectorBytes, matrix);
}

inline int64_t vectors_per_row(const ConstMatrix& matrix) {
  return ceil_div(matrix.cols * size_of(matrix.dtype), kVectorBytes);
}

/// A row of `out` touches at most so many aligned vectors.
inline int64_t vectors_to_write(const ConstMatrix& out) {
  const int64_t size = size_of(out.dtype);
  return ceil_div(out.cols * size + (is_vectorised(out) ? 0 : kVectorBytes - size), kVectorBytes);
}

/// This calls visit(std::true_type) if all the matrices are vectorised, else
/// visit(std::false_type).
template <class Visit>
void visit_alignment(std::initializer_list<ConstMatrix> matrices, Visit&& visit) {
  if (std::ranges::all_of(matrices, [](const ConstMatrix& m) { return is_vectorised(m); })) {
    visit(std::true_type{});
  } else {
    visit(std::false_type{});
  }
}

/// This is a vector on its way from memory, as the aligned words that hold it. Cutting it out waits
/// for them, so a kernel first starts all its loads.
struct Loaded {
  uint32_t words[5] = {};
  uint32_t shift = 0;  // So many bits come before the vector.

  [[nodiscard]] __device__ uint4 vector() const {
    const auto cut = [&](int i) {
      return static_cast<uint32_t>((uint64_t{words[i + 1]} << 32 | words[i]) >> shift % 32);
    };
    return {cut(0), cut(1), cut(2), cut(3)};
  }
};

/// These are one thread's adjacent columns, a vector of them, within a strip of `lanes` vectors.
template <class T, bool kAligned>
class Columns {
 public:
  static constexpr int kCount = kPerVector<T>;
  /// `fitted_to` can move them this far.
  static constexpr int kSlack = kAligned ? 0 : kCount - 1;

  __device__ Columns(int64_t strip, int lane, int lanes, int64_t hidden)
      : first_((strip * lanes + lane) * kCount), hidden_(hidden), lanes_(lanes) {}

  /// The columns with which to store a row of `out`.
  __device__ static Columns of(const Matrix& out, int64_t row, int64_t strip, int lane, int lanes) {
    return Columns(strip, lane, lanes, out.cols).fitted_to(row_of<T>(out, row));
  }

  /// These are moved left, so that stores to `row` are aligned. They may then start before column
  /// 0.
  [[nodiscard]] __device__ Columns fitted_to(const T* row) const {
    Columns columns = *this;
    if (!kAligned) columns.first_ -= reinterpret_cast<uintptr_t>(row) % kVectorBytes / sizeof(T);
    return columns;
  }

  /// These are the same thread's columns, some strips further on.
  [[nodiscard]] __device__ Columns later(int strips) const {
    Columns columns = *this;
    columns.first_ += strips * lanes_ * kCount;
    return columns;
  }

  /// The members below need this to be true.
  [[nodiscard]] __device__ bool any() const { return first_ < hidden_; }

  [[nodiscard]] __device__ int64_t index(int i) const { return first_ + i; }
  [[nodiscard]] __device__ bool has(int i) const {
    return kAligned || static_cast<uint64_t>(first_ + i) < static_cast<uint64_t>(hidden_);
  }

  /// Columns outside the row hold anything. It may read a few bytes beside the row, but none before
  /// the matrix's first element or after its last.
  [[nodiscard]] __device__ Loaded load(const ConstMatrix& matrix, int64_t row) const {
    Loaded loaded;
    const int64_t at = row * matrix.stride + first_;
    const T* data = static_cast<const T*>(matrix.data);
    if constexpr (kAligned) {
      const uint4 vector = *reinterpret_cast<const uint4*>(data + at);
      memcpy(loaded.words, &vector, kVectorBytes);
    } else if (sizeof(T) < 4 && at >= kCount &&
               at + 2 * kCount <= (matrix.rows - 1) * matrix.stride + hidden_) {
      const auto skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(data + at) % 4);
      const auto* words = reinterpret_cast<const uint32_t*>(data + at - skew / sizeof(T));
#pragma unroll
      for (int i = 0; i < 5; ++i) loaded.words[i] = words[i];
      loaded.shift = 8 * skew;
    } else {
      T values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = has(i) ? data[at + i] : T{};
      memcpy(loaded.words, values, kVectorBytes);
    }
    return loaded;
  }

  /// The columns must be fitted to `row`.
  __device__ void store(T* row, uint4 vector) const {
    if (has(0) && has(kCount - 1))
      return store_non_temporal(reinterpret_cast<uint4*>(row + first_), vector);
    T values[kCount];
    memcpy(values, &vector, kVectorBytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (has(i)) row[first_ + i] = values[i];
    }
  }

 private:
  int64_t first_;
  int64_t hidden_;
  int lanes_;
};

/// A vector of T, widened for arithmetic.
template <class T>
struct Wide {
  Sum<T> values[kPerVector<T>] = {};

  Wide() = default;

  __device__ explicit Wide(uint4 vector) {
    if constexpr (sizeof(T) == 2) {
      const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
      for (int i = 0; i < kPerVector<T>; ++i) {
        values[i] = widen(T{static_cast<uint16_t>(words[i / 2] >> (i % 2 * 16))});
      }
    } else {
      memcpy(values, &vector, kVectorBytes);
    }
  }

  __device__ void add_scaled(Sum<T> weight, uint4 vector) {
    const Wide other(vector);
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i)
      values[i] = add_product(values[i], weight, other.values[i]);
  }

  [[nodiscard]] __device__ uint4 rounded() const {
    if constexpr (sizeof(T) == 2) {
      return {narrow_pair<T>(values[0], values[1]), narrow_pair<T>(values[2], values[3]),
              narrow_pair<T>(values[4], values[5]), narrow_pair<T>(values[6], values[7])};
    } else {
      uint4 vector;
      memcpy(&vector, values, kVectorBytes);
      return vector;
    }
  }
};

}  // namespace tokenyard::detail::cuda
