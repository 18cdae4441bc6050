// This adds the products of whole stages of float32 or float64 to a warp's accumulators.
#pragma once

#include <cstdint>

#include "cuda/gemm/portable/config.cuh"

namespace tokenyard::detail::cuda::portable {

template <class C>
class WideProducts {
  using T = typename C::T;
  using Shape = typename C::Shape;
  using A = typename C::A;
  using B = typename C::B;
  static constexpr int kColumnBlocks = Shape::kColumnBlocks;

 public:
  /// It leaves out the subtiles beyond `rows`.
  __device__ WideProducts(typename C::Sums& sums, int rows)
      : sums_(sums), live_(Shape::live_subtiles(rows)) {}

  __device__ __forceinline__ void multiply(int stage) {
    if constexpr (C::kTf32) {
      multiply_tf32(stage);
    } else {
      multiply_plainly(stage);
    }
  }

 private:
  /// This multiplies a whole stage of float32, on the tensor cores.
  __device__ __forceinline__ void multiply_tf32(int stage) {
#pragma unroll
    for (int first = 0; first < A::kTileK; first += 8) {
      const auto word = [&]<class Of>(Of, int offset, int line, int lines, int later) {
        const int own = Of::at(line + lane() / 4, lane() % 4 + later);
        return to_tf32(*pointer(offset + Of::moved(own, lines, first)));
      };
      uint32_t b[kColumnBlocks][2];
#pragma unroll
      for (int i = 0; i < 2 * kColumnBlocks; ++i)
        b[i / 2][i % 2] = word(B{}, stage + A::kBytes, Shape::column(), i / 2 * 8, i % 2 * 4);
#pragma unroll
      for (int s = 0; s < Shape::kSubtiles; ++s) {
        if (s >= live_) break;
        const auto left = [&](int lower, int later) {
          return word(A{}, stage, Shape::row(0), s * Shape::kSubtileStride + lower, later);
        };
        const uint4 a{left(0, 0), left(8, 0), left(0, 4), left(8, 4)};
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
        a[i] = values<A>(stage, Shape::row(0) + lane() / 4,
                         i / 2 * Shape::kSubtileStride + i % 2 * 8, first);
#pragma unroll
      for (int n = 0; n < kColumnBlocks; ++n) {
        const int line = Shape::column() + lane() % 4 * 2;
        const Wide<T> b[2] = {values<B>(stage + A::kBytes, line, 8 * n, first),
                              values<B>(stage + A::kBytes, line + 1, 8 * n, first)};
#pragma unroll
        for (int k = 0; k < kPerVector<T>; ++k) {
#pragma unroll
          for (int i = 0; i < 4 * kLive; ++i)
            sums_.of(i / 4, n)[i % 4] += a[i / 2].values[k] * b[i % 2].values[k];
        }
      }
    }
  }

  __device__ static const T* pointer(int offset) {
    return reinterpret_cast<const T*>(shared_memory<char>() + offset);
  }

  template <class Of>
  __device__ __forceinline__ static Wide<T> values(int stage, int line, int lines, int first_k) {
    const auto at = [&](int k) {
      return pointer(stage + Of::moved(Of::at(line, first_k + k), lines, 0));
    };
    if constexpr (Of::kIsKMajor) return Wide<T>(*reinterpret_cast<const uint4*>(at(0)));
    Wide<T> wide;
#pragma unroll
    for (int k = 0; k < kPerVector<T>; ++k) wide.values[k] = *at(k);
    return wide;
  }

  typename C::Sums& sums_;
  int live_;
};

}  // namespace tokenyard::detail::cuda::portable
