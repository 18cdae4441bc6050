// A WarpTile adds the products of dense stages to a warp's accumulators.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/config.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
class WarpTile {
  using T = typename C::T;
  using Shape = typename C::Shape;
  using A = typename C::A;
  using B = typename C::B;
  static constexpr int kColumnBlocks = Shape::kColumnBlocks;

 public:
  /// It leaves out the subtiles beyond `rows`.
  __device__ WarpTile(typename C::Sums& sums, int rows)
      : sums_(sums), live_(Shape::live_subtiles(rows)) {}

  /// These hold 16 of K, in 16-bit values.
  struct Fragments {
    uint4 a[Shape::kSubtiles];
    uint4 b[kColumnBlocks / 2];
  };

  /// Fragments are loaded and multiplied in slices, so that the two can alternate.
  static constexpr int kSlices = kColumnBlocks / 2;

  /// The early slices load the most, so that all is there when it is needed.
  __device__ __forceinline__ static void load(Fragments& to, int stage, int first_k, int slice) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (s / 2 != slice) continue;
      to.a[s] =
          A::template fragment<true>(stage, Shape::row(0), s * Shape::kSubtileStride, first_k);
    }
#pragma unroll
    for (int n = 0; n < kSlices; ++n) {
      if (lesser(n, 2) != slice) continue;
      to.b[n] = B::template fragment<false>(stage + A::kBytes, Shape::column(), 16 * n, first_k);
    }
  }

  template <bool kAllLive>
  __device__ __forceinline__ void multiply(const Fragments& in, int slice) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {
      if (!kAllLive && s >= live_) continue;
      mma<T>(sums_.of(s, 2 * slice), in.a[s], in.b[slice].x, in.b[slice].y);
      mma<T>(sums_.of(s, 2 * slice + 1), in.a[s], in.b[slice].z, in.b[slice].w);
    }
  }

  /// This multiplies a whole stage of float32, on the tensor cores.
  __device__ __forceinline__ void multiply_tf32(int stage) {
#pragma unroll
    for (int first = 0; first < A::kTileK; first += 8) {
      const auto word = [&]<class Of>(Of, int offset, int line, int later) {
        return to_tf32(*pointer(offset + Of::at(line + lane() / 4, first + lane() % 4 + later)));
      };
      uint32_t b[kColumnBlocks][2];
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks; ++i)
        b[i / 2][i % 2] = word(B{}, stage + A::kBytes, Shape::column() + i / 2 * 8, i % 2 * 4);
#pragma unroll
      for (int s = 0; s < Shape::kSubtiles; ++s) {
        if (s >= live_) break;
        const int row = Shape::row(s);
        const uint4 a{word(A{}, stage, row, 0), word(A{}, stage, row + 8, 0),
                      word(A{}, stage, row, 4), word(A{}, stage, row + 8, 4)};
#pragma unroll
        for (int n = 0; n < kColumnBlocks; ++n) mma_tf32(sums_.of(s, n), a, b[n][0], b[n][1]);
      }
    }
  }

  /// This multiplies a whole stage in plain arithmetic, a vector of K at a time. Each count of live
  /// subtiles has its own loop, since a branch within would keep loads from running ahead.
  template <int kLive = Shape::kSubtiles>
  __device__ __forceinline__ void multiply_plainly(int stage) {
    if (live_ < kLive) {
      if constexpr (kLive > 1) multiply_plainly<kLive - 1>(stage);
      return;
    }
#pragma unroll 1
    for (int first = 0; first < A::kTileK; first += kPerVector<T>) {
      Wide<T> a[2 * kLive];
#pragma unroll
      for (int i = 0; i < 2 * kLive; ++i)
        a[i] = values<A>(stage, Shape::row(i / 2) + lane() / 4 + i % 2 * 8, first);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const int line = Shape::column() + n * 8 + lane() % 4 * 2;
        const Wide<T> b[2] = {values<B>(stage + A::kBytes, line, first),
                              values<B>(stage + A::kBytes, line + 1, first)};
#pragma unroll
        for (int k = 0; k < kPerVector<T>; ++k) {
#pragma unroll
          for (int i = 0; i < 4 * kLive; ++i)
            sums_.of(i / 4, n)[i % 4] += a[i / 2].values[k] * b[i % 2].values[k];
        }
      }
    }
  }

 private:
  __device__ static const T* pointer(int offset) {
    return reinterpret_cast<const T*>(shared_memory<char>() + offset);
  }

  template <class Of>
  __device__ __forceinline__ static Wide<T> values(int stage, int line, int first_k) {
    if constexpr (Of::kIsKMajor)
      return Wide<T>(*reinterpret_cast<const uint4*>(pointer(stage + Of::at(line, first_k))));
    Wide<T> wide;
#pragma unroll
    for (int k = 0; k < kPerVector<T>; ++k)
      wide.values[k] = *pointer(stage + Of::at(line, first_k + k));
    return wide;
  }

  typename C::Sums& sums_;
  int live_;
};

}  // namespace tokenyard::detail::cuda::portable
