// These find and load the scales and zeros of a regular weight.
#pragma once

#include "core/formats/packed.h"
#include "cuda/common/words.cuh"
#include "cuda/formats/pairs.cuh"

namespace tokenyard::detail::cuda {

/// These are one expert's scales and zeros, in a regular weight.
struct ExpertScales {
  const void* scales = nullptr;
  const uint8_t* zeros = nullptr;
  DType dtype = DType::kByte;

  ExpertScales() = default;

  __device__ ExpertScales(const Packed& packed, int32_t expert)
      : scales(packed.scales_of(expert)),
        zeros(packed.zeros_of(expert)),
        dtype(packed.scales.dtype) {}

  // A scale's place is the sum of these two. Beyond the weight they give its last row or column.
  __device__ static uint32_t of_row(const Packed& packed, int32_t row) {
    return (lesser(row, packed.rows - 1) >> packed.row_shift) *
           static_cast<uint32_t>(packed.scales.stride);
  }
  __device__ static uint32_t of_col(const Packed& packed, int32_t col) {
    return lesser(col, packed.cols - 1) >> packed.col_shift;
  }

  __device__ void prefetch(uint32_t index) const {
    prefetch_to_l2(static_cast<const char*>(scales) + index * size_of(dtype));
    if (zeros != nullptr) prefetch_to_l2(zeros + index);
  }
};

/// An e2m1 code times an e4m3 scale is exact in 16 bits, so a kernel that sums along a row may
/// apply the row's scale once, afterwards. To stay in range, its products are this much too small.
constexpr int kDeferredShift = 8;

__device__ __forceinline__ float deferred_scale(const Packed& packed, int32_t expert, int32_t row) {
  return packed.row_scale(expert, row) * (1 << kDeferredShift);
}

/// This makes a pair of T from two such scales, times 2^kShift.
template <class T, int kShift>
__device__ __forceinline__ uint32_t deferring_pair(uint32_t bytes) {
  using Bytes = Pairs<E4m3, Half, Pairing::kNeighbours>;
  constexpr int kExponent = kShift - kDeferredShift + Bytes::kShift;
  const uint32_t halves = Bytes::at(bytes, 0, 0);
  if (std::is_same_v<T, Half>)
    return multiply_add_pairs<Half>(halves, power_of_two_pair<Half>(kExponent), kSignBits);
  const float gain = float_from_bits((127U + kExponent) << 23);
  return narrow_pair<T>(half_of<Half>(halves, 0) * gain, half_of<Half>(halves, 1) * gain);
}

/// These are the scales of a lane's runs. They are waited for only when they are converted.
template <int kCount>
class PendingScales {
 public:
  /// index_at(i) is the place of a run's scale among the expert's.
  template <class Format, class IndexAt>
  __device__ __forceinline__ void load(const ExpertScales& own, IndexAt index_at) {
    const auto from = [&](auto element, const void* first, uint32_t(&words)[kCount]) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        words[i] = load_global(static_cast<const decltype(element)*>(first) + index_at(i));
    };
    if constexpr (kHasTwoScales<Format>) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        bits_[i] = load_global(static_cast<const uint16_t*>(own.scales) + index_at(i) / 2);
    } else {
      visit_scales<Format>(own.dtype, [&](auto element) { from(element, own.scales, bits_); });
    }
    if constexpr (Format::kInfo.has_zeros) {
#pragma unroll
      for (uint32_t& zero : zeros_) zero = Format::kDefaultZero;
      if (own.zeros != nullptr) from(uint8_t{}, own.zeros, zeros_);
    }
  }

  template <class Format>
  __device__ __forceinline__ void convert(DType dtype, Scale (&out)[kCount]) const {
    constexpr bool kHasZeros = Format::kInfo.has_zeros;
    const auto with = [&](auto factor_of) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        out[i] = {factor_of(bits_[i]), kHasZeros ? zeros_[i] & 15 : 0};
    };
    visit_scales<Format>(dtype, [&](auto element) {
      constexpr int kShift = 32 - 8 * sizeof(element);
      if constexpr (sizeof(element) == 1) {
        with([](uint32_t bits) { return byte_scale<Format>(bits); });
      } else if (sizeof(element) == 2 && dtype == DType::kFloat16) {
        with([](uint32_t bits) { return half_of<Half>(bits, 0); });
      } else {
        with([](uint32_t bits) { return float_from_bits(bits << kShift); });
      }
    });
  }

  /// This makes a pair of T from each two scales times 2^kShift, and says whether all are exact.
  template <class T, class Format, int kShift>
  __device__ __forceinline__ bool as_pairs(DType dtype, uint32_t (&out)[(kCount + 1) / 2]) const {
    constexpr bool kIsHalf = std::is_same_v<T, Half>;
    constexpr uint32_t kBoth = 0x00010001;
    uint32_t faults = 0;
    if constexpr (std::is_same_v<typename Format::ByteScale, E8m0> &&
                  !Format::kInfo.takes_float_scales) {
      // Only the exponent moves. Adding to a byte sets bit 8 from a chosen value on.
      constexpr int kAdded = (kIsHalf ? 15 : 127) + kShift - 127;
      constexpr uint32_t kLeast = greater(1 - kAdded, 0);
      constexpr uint32_t kMost = (kIsHalf ? 30 : 254) - kAdded;
#pragma unroll
      for (int p = 0; 2 * p < kCount; ++p) {
        const uint32_t bytes = pair_of(bits_, p);
        out[p] = (bytes + static_cast<uint32_t>(kAdded) * kBoth) << (kIsHalf ? 10 : 7);
        faults |=
            (bytes + (255 - kMost) * kBoth) | (kLeast > 0 ? ~(bytes + (256 - kLeast) * kBoth) : 0);
      }
      return (faults & 256 * kBoth) == 0;
    } else if (dtype == (kIsHalf ? DType::kFloat16 : DType::kBFloat16)) {
      // Zero times an overflow is NaN.
#pragma unroll
      for (int p = 0; 2 * p < kCount; ++p) {
        out[p] = multiply_add_pairs<T>(pair_of(bits_, p), power_of_two_pair<T>(kShift), kSignBits);
        faults = multiply_add_pairs<T>(out[p], 0, faults);
      }
      return faults == 0;
    } else {
      Scale scales[kCount];
      convert<Format>(dtype, scales);
      const auto whole = [&](int i) {
        return scales[lesser(i, kCount - 1)].factor * float_from_bits((127U + kShift) << 23);
      };
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        out[i / 2] = narrow_pair<T>(whole(i / 2 * 2), whole(i / 2 * 2 + 1));
        faults |= bits_of_float(half_of<T>(out[i / 2], i % 2) - whole(i));
      }
      return faults == 0;
    }
  }

  /// In a format with two scales for each run, these are their bytes.
  [[nodiscard]] __device__ uint32_t two_scales(int i) const { return bits_[i]; }

  /// The first half of the run is then dequantised with the scale of the second.
  __device__ __forceinline__ void skip_first_scale(int i) { bits_[i] >>= 8; }

  /// A row's scale takes the place of a zero, as no format has both.
  __device__ __forceinline__ void set_row_scale(int i, float scale) {
    zeros_[i] = bits_of_float(scale);
  }
  [[nodiscard]] __device__ float row_scale(int i) const { return float_from_bits(zeros_[i]); }

  [[nodiscard]] __device__ uint32_t zero_pair(int p) const {
    return pair_of(zeros_, p) & 0x000f000f;
  }

 private:
  __device__ static uint32_t pair_of(const uint32_t (&words)[kCount], int p) {
    return permute_bytes(words[2 * p], words[lesser(2 * p + 1, kCount - 1)], 0x5410);
  }

  /// This calls visit(word) with the unsigned type of a scale's size.
  template <class Format, class Visit>
  __device__ __forceinline__ static void visit_scales(DType dtype, Visit visit) {
    if constexpr (kTakesByteScales<Format>) {
      if (constexpr bool kOnlyBytes = !Format::kInfo.takes_float_scales;
          kOnlyBytes || dtype == DType::kByte)
        return visit(uint8_t{});
    }
    dtype == DType::kFloat32 ? visit(uint32_t{}) : visit(uint16_t{});
  }

  uint32_t bits_[kCount];
  uint32_t zeros_[kCount];
};

}  // namespace tokenyard::detail::cuda
