// A stage holds an operand's share of one step of K in shared memory, and loaders copy it there.
//
// A line is a row or a column of the tile. A stage keeps the order of global memory, which is
// K-major if each line is contiguous, and MN-major otherwise.
#pragma once

#include <cstdint>

#include "cuda/common/columns.cuh"
#include "cuda/common/words.cuh"
#include "cuda/gemm/portable/shape.cuh"
#include "cuda/ptx/tensor_cores.cuh"

namespace tokenyard::detail::cuda::portable {

template <class T, int Lines, int TileK, bool IsKMajor>
struct Stage {
  static constexpr int kLines = Lines;
  static constexpr int kTileK = TileK;
  static constexpr bool kIsKMajor = IsKMajor;
  static constexpr int kRows = kIsKMajor ? kLines : kTileK;
  // A row has so many vectors.
  static constexpr int kVectors = (kIsKMajor ? kTileK : kLines) / kPerVector<T>;
  static constexpr int kBytes = kRows * kVectors * kVectorBytes;

  /// Vectors are swapped about, so that the same one of eight rows lies in eight sets of banks.
  __device__ static int vector_at(int row, int vector) {
    const int swap = kVectors >= 8 ? row % 8 : row / (8 / lesser(kVectors, 8)) % kVectors;
    return (row * kVectors + (vector ^ swap)) * kVectorBytes;
  }

  __device__ static int at(int line, int at_k) {
    const int along = kIsKMajor ? at_k : line;
    return vector_at(kIsKMajor ? line : at_k, along / kPerVector<T>) +
           along % kPerVector<T> * static_cast<int>(sizeof(T));
  }

  /// This moves a place on by multiples of 8 that share no bit with its own line and K. The
  /// compiler then sees constant offsets, and keeps fewer addresses in registers.
  __device__ static int moved(int place, int lines, int ks) {
    constexpr int kSwapped = 7 * kVectorBytes;
    const int along = (kIsKMajor ? ks : lines) * static_cast<int>(sizeof(T));
    return (place ^ (along & kSwapped)) + (along & ~kSwapped) +
           (kIsKMajor ? lines : ks) * kVectors * kVectorBytes;
  }

  /// This loads 16 lines by 16 of K, in 16-bit values, from the stage at this offset. The corner is
  /// (line + lines, first_k), where `lines` is a constant. The left operand of mma takes its four
  /// matrices along the lines first, and two right ones take theirs along K first.
  template <bool kIsLeft>
  __device__ __forceinline__ static uint4 fragment(int stage, int line, int lines, int first_k) {
    const int low = lane() & 8;
    const int high = lane() / 16 * 8;
    const int own = at(line + (kIsLeft ? low : high) + (kIsKMajor ? lane() % 8 : 0),
                       (kIsLeft ? high : low) + (kIsKMajor ? 0 : lane() % 8));
    return load_matrices<!kIsKMajor>(shared_address(shared_memory<char>()) + stage +
                                     moved(own, lines, first_k));
  }
};

/// This copies `count` values, which may be any number, and fills the vector up with zeros.
template <class T, bool kAligned>
__device__ __forceinline__ void copy_vector(int to, const T* from, int count) {
  if constexpr (kAligned) {
    copy_async(shared_address(shared_memory<char>()) + to, from, count > 0);
  } else {
    T values[kPerVector<T>];
#pragma unroll
    for (int i = 0; i < kPerVector<T>; ++i) values[i] = i < count ? from[i] : T{};
    uint4 vector;
    memcpy(&vector, values, kVectorBytes);
    *reinterpret_cast<uint4*>(shared_memory<char>() + to) = vector;
  }
}

/// A thread has the same vector of every few rows of a stage.
template <class Stage, int kThreads>
struct Share {
  static constexpr int kRowStep = kThreads / Stage::kVectors;
  static constexpr int kCount = Stage::kRows / kRowStep;
  static_assert(kThreads % Stage::kVectors == 0 && Stage::kRows % kRowStep == 0);

  __device__ static int vector() { return static_cast<int>(threadIdx.x % Stage::kVectors); }
  __device__ static int row(int i) {
    return static_cast<int>(threadIdx.x / Stage::kVectors) + i * kRowStep;
  }
  __device__ static int place(int i) {
    if constexpr (kRowStep % 8 == 0)  // The compiler then sees a constant offset.
      return Stage::vector_at(row(0), vector()) + i * kRowStep * Stage::kVectors * kVectorBytes;
    return Stage::vector_at(row(i), vector());
  }
};

/// This loads an operand whose rows in memory are the lines. row_of_copy(i) is the row for this
/// thread's i-th line, or -1.
template <class T, class Stage, int kThreads, bool kAligned>
class KMajorLoader {
 public:
  using Own = Share<Stage, kThreads>;

  KMajorLoader() = default;

  template <class RowOfCopy>
  __device__ KMajorLoader(const ConstMatrix& matrix, int32_t size_k, RowOfCopy row_of_copy)
      : left_(size_k - Own::vector() * kPerVector<T>) {
#pragma unroll
    for (int i = 0; i < Own::kCount; ++i) {
      const int64_t row = row_of_copy(i);
      from_[i] = row_of<T>(matrix, greater<int64_t>(row, 0)) + Own::vector() * kPerVector<T>;
      live_ |= row >= 0 ? 1U << i : 0;
    }
  }

  /// This copies this thread's i-th vector of the current step, to the stage at this offset.
  __device__ __forceinline__ void copy(int stage, int i) const {
    copy_vector<T, kAligned>(stage + Own::place(i), from_[i] + done_,
                             (live_ >> i & 1) != 0 ? left_ - done_ : 0);
  }

  __device__ __forceinline__ void advance() { done_ += Stage::kTileK; }

 private:
  const T* from_[Own::kCount];
  uint32_t live_ = 0;
  int32_t left_;
  int32_t done_ = 0;
};

/// These are some adjacent columns of a matrix.
struct ColumnRun {
  int64_t first;
  int64_t count;  // It may be any number.
};

/// This loads an operand whose rows [begin, end) in memory are K, or with kGathers the rows that
/// `sources` names for them. run_of_line(line) gives the columns from a line that starts a vector.
template <class T, class Stage, int kThreads, bool kAligned, bool kGathers>
class MnMajorLoader {
 public:
  using Own = Share<Stage, kThreads>;

  MnMajorLoader() = default;

  template <class RunOfLine>
  __device__ MnMajorLoader(const ConstMatrix& matrix, int32_t begin, int32_t end,
                           const int32_t* sources, RunOfLine run_of_line)
      : sources_(sources), stride_(matrix.stride), row_(begin), end_(end) {
    const ColumnRun run = run_of_line(opaque(Own::vector()) * kPerVector<T>);
    from_ = row_of<T>(matrix, kGathers ? 0 : row_ + Own::row(0)) + run.first;
    count_ = static_cast<int>(lesser<int64_t>(run.count, kPerVector<T>));
    look_up(0);
  }

  /// Call this before a step's copies.
  __device__ __forceinline__ void begin_step() {
#pragma unroll
    for (int i = 0; kGathers && i < Own::kCount; ++i)
      rows_[i] = shuffle(later_[i * Own::kRowStep / kWarp],
                         opaque(Own::row(0)) + i * Own::kRowStep % kWarp);
    look_up(1);
  }

  __device__ __forceinline__ void copy(int stage, int i) const {
    const int32_t row = kGathers ? rows_[i] : i * Own::kRowStep;
    const bool is_live = kGathers ? row >= 0 : row_ + Own::row(i) < end_;
    const T* from = kAligned ? rows_on(from_, row, static_cast<int32_t>(stride_ * sizeof(T)))
                             : from_ + row * stride_;
    copy_vector<T, kAligned>(stage + Own::place(i), from, is_live ? count_ : 0);
  }

  __device__ __forceinline__ void advance() {
    row_ += Stage::kTileK;
    if constexpr (!kGathers) from_ += Stage::kTileK * stride_;
  }

 private:
  static constexpr int kPerLane = (Stage::kTileK + kWarp - 1) / kWarp;

  /// Each warp reads all indices of a step. It does so a step early, so that no copy waits for one.
  __device__ __forceinline__ void look_up(int steps_ahead) {
#pragma unroll
    for (int i = 0; kGathers && i < kPerLane; ++i) {
      const int32_t later = steps_ahead * Stage::kTileK + i * kWarp + lane();
      later_[i] = later >= end_ - row_ ? -1 : sources_[row_ + later];
    }
  }

  const T* from_;
  const int32_t* sources_;
  int64_t stride_;
  int32_t row_;
  int32_t end_;
  int count_;
  int32_t rows_[Own::kCount];
  int32_t later_[kPerLane];
};

}  // namespace tokenyard::detail::cuda::portable
