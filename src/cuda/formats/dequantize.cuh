// This dequantises runs of codes in registers, to the bits of Packed::dequantize.
//
// Codes first become exact pairs. If a scale is exact in 16 bits too, one multiplication of pairs
// rounds as the float32 product would. Any other scale is applied in float32.
#pragma once

#include "cuda/common/columns.cuh"
#include "cuda/formats/pairs.cuh"
#include "cuda/formats/scales.cuh"

namespace tokenyard::detail::cuda {

struct Widen {
  template <class T>
  __device__ auto operator()(T value) const {
    return widen(value);
  }
};

template <class Format>
struct RunCodes {
  static constexpr int kVectors = Format::kRunBytes / kVectorBytes;
  uint4 vectors[kVectors] = {};

  __device__ __forceinline__ static RunCodes load(const uint8_t* row, uint32_t run) {
    RunCodes codes;
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      codes.vectors[v] =
          load_non_temporal(reinterpret_cast<const uint4*>(row) + run * kVectors + v);
    return codes;
  }
};

/// This holds the scales of kCount runs for each lane, and applies them. With kDefersRowScales, the
/// caller multiplies its sums by `deferred_scale` in a format that has row scales.
template <class T, class Format, int kCount, Pairing kPairing = Pairing::kNeighbours,
          bool kDefersRowScales = false>
class RunDequantizer {
 public:
  using Own = Pairs<typename Format::Code, T, kPairing>;
  using Exact = typename Own::Exact;
  static constexpr bool kCanScalePairs = std::is_same_v<Exact, T>;
  static constexpr int kPairsPerWord = Format::kPerWord / 2;

  /// A lane that is not live multiplies its codes by 0.
  __device__ __forceinline__ RunDequantizer(DType dtype, const PendingScales<kCount>& scales,
                                            bool is_live = true)
      : dtype_(dtype), scales_(scales), is_live_(is_live) {}

  // These are the two ways to scale a pair from `Own`.
  __device__ __forceinline__ static uint32_t in_pairs(uint32_t pair, uint32_t factors) {
    return multiply_add_pairs<T>(pair, factors, kSignBits);
  }
  __device__ __forceinline__ static uint32_t in_floats(uint32_t pair, float low, float high) {
    if (Own::kShift > 0)
      pair = multiply_add_pairs<Exact>(pair, power_of_two_pair<Exact>(Own::kShift), kSignBits);
    return narrow_pair<T>(half_of<Exact>(pair, 0) * low, half_of<Exact>(pair, 1) * high);
  }

  /// The whole warp must call this. It calls visit(dequantize) once. dequantize(i, codes, take)
  /// calls take(v, vector) with each eight values of the i-th run, in the order of their pairs.
  template <class Visit>
  __device__ __forceinline__ void with_dequantizer(Visit visit) const {
    if constexpr (kHasTwoScales<Format>) {
      with_two_scales(visit);
    } else {
      with_one_scale(visit);
    }
  }

 private:
  template <class Visit>
  __device__ __forceinline__ void with_two_scales(Visit visit) const {
    visit(dequantizer_with([&](uint32_t pair, int i, int half) {
      const uint32_t bytes = is_live_ ? scales_.two_scales(i) : 0;
      if constexpr (kDefersRowScales) {
        return in_pairs(pair, repeat_half(deferring_pair<T, Own::kShift>(bytes), half));
      } else {
        const float factor = byte_scale<Format>(bytes >> 8 * half & 255) * scales_.row_scale(i);
        return in_floats(pair, factor, factor);
      }
    }));
  }

  template <class Visit>
  __device__ __forceinline__ void with_one_scale(Visit visit) const {
    if constexpr (kCanScalePairs) {
      uint32_t factors[(kCount + 1) / 2];
      if (ballot(!scales_.template as_pairs<T, Format, Own::kShift>(dtype_, factors)) == 0)
          [[likely]] {
        return visit(dequantizer_with([&](uint32_t pair, int i, int) {
          return in_pairs(pair, repeat_half(is_live_ ? factors[i / 2] : 0, i % 2));
        }));
      }
    }
    Scale scales[kCount];
    scales_.template convert<Format>(dtype_, scales);
    visit(dequantizer_with([&](uint32_t pair, int i, int) {
      const float factor = is_live_ ? scales[i].factor : 0;
      return in_floats(pair, factor, factor);
    }));
  }

  /// scaled(pair, i, half) scales a pair from that half of the i-th run.
  template <class Scaled>
  __device__ __forceinline__ auto dequantizer_with(Scaled scaled) const {
    return [this, scaled](int i, const RunCodes<Format>& codes, auto take) {
      const uint32_t offsets =
          Format::kInfo.has_zeros ? repeat_half(Own::offsets(scales_.zero_pair(i / 2)), i % 2) : 0;
      const auto pair = [&](int p) {
        const int word = p / kPairsPerWord;
        return scaled(
            Own::at(word_of(codes.vectors[word / 4], word % 4), p % kPairsPerWord, offsets), i,
            p / 8);
      };
#pragma unroll
      for (int v = 0; v < kRun / 8; ++v)
        take(v, uint4{pair(4 * v), pair(4 * v + 1), pair(4 * v + 2), pair(4 * v + 3)});
    };
  }

  DType dtype_;
  const PendingScales<kCount>& scales_;
  bool is_live_;
};

}  // namespace tokenyard::detail::cuda
