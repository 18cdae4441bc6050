// How the row kernels cut rows among threads, and load, convert and store each thread's 16 bytes.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "core/common.h"
#include "cuda/intrinsics.cuh"
#include "cuda/tuning.h"

namespace tokenyard::detail::cuda {

constexpr int kVectorBytes = sizeof(uint4);

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

/// What L2 reads from DRAM before it can take a write to part of it.
constexpr int kSectorBytes = 32;

/// Whether every row is a whole number of aligned units. True of the absent matrix.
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

/// Calls visit(std::true_type) if all the matrices are vectorised, else visit(std::false_type).
template <class Visit>
void visit_alignment(std::initializer_list<ConstMatrix> matrices, Visit&& visit) {
  if (std::ranges::all_of(matrices, [](const ConstMatrix& m) { return is_vectorised(m); })) {
    visit(std::true_type{});
  } else {
    visit(std::false_type{});
  }
}

/// Maps a grid onto work items. 2^lane_bits adjacent threads share an item, so a block takes
/// several when rows are narrow, and `chunks` adjacent blocks share it when they are wide.
struct Tiling {
  int lane_bits;
  uint32_t chunks;

  /// For items that have work for `threads` threads each.
  static Tiling of(int64_t threads) {
    const auto lanes = std::bit_ceil(static_cast<uint32_t>(lesser<int64_t>(threads, kRowThreads)));
    const int64_t chunks = std::clamp<int64_t>(ceil_div(threads, lanes), 1, INT32_MAX);
    return {std::countr_zero(lanes), static_cast<uint32_t>(chunks)};
  }

  [[nodiscard]] int64_t blocks(int64_t items) const {
    return ceil_div(items, kRowThreads >> lane_bits) * chunks;
  }

  [[nodiscard]] __device__ int lanes() const { return 1 << lane_bits; }
  [[nodiscard]] __device__ int lane() const {
    return static_cast<int>(threadIdx.x) & (lanes() - 1);
  }
  [[nodiscard]] __device__ uint32_t chunk(uint32_t block) const { return block % chunks; }
  [[nodiscard]] __device__ uint32_t item(uint32_t block) const {
    return block / chunks * (kRowThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  }
};

/// One thread's columns within a strip of `lanes` vectors. Aligned, they are one vector. Otherwise
/// they lie `lanes` apart, so that each scalar access still coalesces across the threads.
template <class T, bool kAligned>
class Columns {
 public:
  static constexpr int kCount = kPerVector<T>;

  __device__ Columns(int64_t strip, int lane, int lanes, int64_t hidden)
      : first_(strip * lanes * kCount + (kAligned ? lane * kCount : lane)),
        hidden_(hidden),
        lanes_(lanes) {}

  /// The same thread's columns, some strips further on.
  [[nodiscard]] __device__ Columns later(int strips) const {
    Columns columns = *this;
    columns.first_ += strips * lanes_ * kCount;
    return columns;
  }

  /// The members below need this to be true.
  [[nodiscard]] __device__ bool any() const { return first_ < hidden_; }

  [[nodiscard]] __device__ int64_t index(int i) const {
    return first_ + (kAligned ? i : i * lanes_);
  }
  [[nodiscard]] __device__ bool has(int i) const {
    return kAligned || i * lanes_ < static_cast<int>(lesser<int64_t>(hidden_ - first_, INT32_MAX));
  }

  /// Columns beyond the row's end read as zero.
  __device__ uint4 load(const T* row) const {
    uint4 vector;
    if constexpr (kAligned) {
      vector = *reinterpret_cast<const uint4*>(row + first_);
    } else {
      T values[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = has(i) ? (row + first_)[i * lanes_] : T{};
      memcpy(&vector, values, kVectorBytes);
    }
    return vector;
  }

  __device__ void store(T* row, uint4 vector) const {
    if constexpr (kAligned) {
      store_streaming(reinterpret_cast<uint4*>(row + first_), vector);
    } else {
      T values[kCount];
      memcpy(values, &vector, kVectorBytes);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (has(i)) (row + first_)[i * lanes_] = values[i];
      }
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
