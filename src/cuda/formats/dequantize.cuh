// Decodes a run of packed weights into 16-bit values, in registers, to the bits of Packed::decode.
//
// Codes first become exact pairs. If the scale is exact in 16 bits too, one multiplication of pairs
// rounds as the float32 product would. Any other scale is applied in float32.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/formats/packed.h"
#include "cuda/common/columns.cuh"
#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

struct Widen {
  template <class T>
  __device__ auto operator()(T value) const {
    return widen(value);
  }
};

/// One expert's scales and zeros, in a regular weight.
struct ExpertScales {
  const void* scales = nullptr;
  const uint8_t* zeros = nullptr;
  DType dtype = DType::kByte;

  ExpertScales() = default;

  __device__ ExpertScales(const Packed& packed, int32_t expert)
      : scales(address_of(packed.scales, 0, packed.first_scale(expert))),
        zeros(packed.zeros != nullptr ? packed.zeros + packed.first_scale(expert) : nullptr),
        dtype(packed.scales.dtype) {}

  // A scale's place is the sum of these two. Beyond the weight they give its last row or column.
  __device__ static uint32_t of_row(const Packed& packed, int32_t row) {
    return (lesser(row, packed.rows - 1) >> packed.row_shift) *
           static_cast<uint32_t>(packed.scales.stride);
  }
  __device__ static uint32_t of_col(const Packed& packed, int32_t col) {
    return lesser(col, packed.cols - 1) >> packed.col_shift;
  }
};

/// A warp asks L2 for the scales and zeros of `count` rows, in the given columns of scales.
__device__ __forceinline__ void prefetch_scale_rows(const Packed& packed, int32_t expert,
                                                    int32_t first_row, int32_t count,
                                                    int32_t first_col = 0,
                                                    int32_t end_col = INT32_MAX) {
  const int32_t end_row = first_row + lesser(count, packed.rows - first_row);
  const auto size = static_cast<int32_t>(size_of(packed.scales.dtype));
  end_col = lesser(end_col, static_cast<int32_t>(packed.scales.cols));
#pragma unroll 1
  for (int32_t row = first_row + static_cast<int32_t>(threadIdx.x % kWarp); row < end_row;
       row += greater(kWarp, packed.block_rows)) {
    const int64_t start =
        packed.first_scale(expert) + (row >> packed.row_shift) * packed.scales.stride;
#pragma unroll 1
    for (int32_t col = first_col; col < end_col; col += kSectorBytes / size) {
      prefetch_to_l2(row_of<char>(packed.scales, 0) + (start + col) * size);
      if (packed.zeros != nullptr) prefetch_to_l2(packed.zeros + start + col);
    }
  }
}

/// The scales of a lane's runs. They are converted, and so waited for, only when they are needed.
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
    visit_scales<Format>(own.dtype, [&](auto element) { from(element, own.scales, bits_); });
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
        with([](uint32_t bits) { return widen(Half{static_cast<uint16_t>(bits)}); });
      } else {
        with([](uint32_t bits) { return float_from_bits(bits << kShift); });
      }
    });
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t bits(int i) const { return bits_[i]; }

 private:
  /// Calls visit(word) with the unsigned type of a scale's size.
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

template <class Format>
struct RunCodes {
  static constexpr int kVectors = Format::kRunBytes / kVectorBytes;
  uint4 vectors[kVectors] = {};

  [[nodiscard]] __device__ __forceinline__ uint32_t word(int i) const {
    const uint4& vector = vectors[i / 4];
    return i % 4 == 0 ? vector.x : i % 4 == 1 ? vector.y : i % 4 == 2 ? vector.z : vector.w;
  }

  __device__ __forceinline__ static RunCodes load(const uint8_t* row, uint32_t run) {
    RunCodes codes;
#pragma unroll
    for (int v = 0; v < kVectors; ++v)
      codes.vectors[v] =
          load_non_temporal(reinterpret_cast<const uint4*>(row) + run * kVectors + v);
    return codes;
  }
};

/// Which two of each eight codes make a pair. Those that are four apart lie at the same place in
/// both halves of a word of 4-bit codes, and so take fewer instructions.
enum class Pairing : uint8_t { kNeighbours, kFourApart };

/// at(codes, i) is the i-th pair of codes as two values of Exact, each kUnit times too small.
template <class Code, class T, Pairing kPairing>
struct Pairs;

template <class T, Pairing kPairing>
struct Pairs<E4m3, T, kPairing> {
  using Exact = Half;
  static constexpr float kUnit = kConvertsE4m3 ? 1 : 256;

  __device__ explicit Pairs(uint32_t) {}

  template <class Codes>
  [[nodiscard]] __device__ __forceinline__ uint32_t at(const Codes& codes, int i) const {
    const uint32_t word = kPairing == Pairing::kNeighbours
                              ? codes.word(i / 2)
                              : permute_bytes(codes.word(i / 4 * 2), codes.word(i / 4 * 2 + 1),
                                              i % 4 < 2 ? 0x5140 : 0x7362);
    if constexpr (kConvertsE4m3) return halves_of_e4m3(word >> i % 2 * 16);
    const uint32_t high = permute_bytes(word, 0, i % 2 == 0 ? 0x1404 : 0x3424);
    const uint32_t size = high >> 1 & 0x3f803f80;
    return (high & 0x80008000) | size | ((size + 0x00800080) & 0x40004000);  // only NaN carries
  }
};

template <class T, Pairing kPairing>
struct Pairs<E2m1, T, kPairing> {
  using Exact = T;
  static constexpr float kUnit = std::is_same_v<T, Half> ? 0x1p14F : 0x1p126F;

  __device__ explicit Pairs(uint32_t) {}

  /// A code's bits go to the bottom of the exponent, and its sign to the top.
  template <class Codes>
  [[nodiscard]] __device__ __forceinline__ uint32_t at(const Codes& codes, int i) const {
    const uint32_t word = codes.word(i / 4);
    constexpr bool kIsApart = kPairing == Pairing::kFourApart;
    const int low = kIsApart ? i % 2 * 4 : 0;  // the codes' lowest bit in each half of `both`
    const uint32_t both = kIsApart ? word >> i % 4 / 2 * 8 & 0x000f000f << low
                                   : permute_bytes(word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f,
                                                   0x8480 + i % 4 * 0x0101);
    if constexpr (std::is_same_v<T, Half>)
      return (both << (12 - low) & 0x80008000) | (both << (9 - low) & 0x0e000e00);
    return both * (((1 << 12) + (1 << 6)) >> low) & 0x81c081c0;
  }
};

template <class T, Pairing kPairing>
struct Pairs<UInt4, T, kPairing> {
  using Exact = T;
  static constexpr float kUnit = 1;

  __device__ explicit Pairs(uint32_t zero) : offset_(zero * 0x00010001 + (kBases | 0x80008000)) {}

  /// A code in the mantissa of a base adds itself to that.
  template <class Codes>
  [[nodiscard]] __device__ __forceinline__ uint32_t at(const Codes& codes, int i) const {
    const uint32_t word = codes.word(i / 4);
    const uint32_t both = kPairing == Pairing::kFourApart
                              ? word >> i % 4 * 4
                              : permute_bytes(word, word >> 4, 0x0400 + i % 4 * 0x0101);
    return multiply_add_pairs<T>(masked_or(both, 0x000f000f, kBases),
                                 kIsHalf ? 0x3c003c00 : 0x3f803f80, offset_);
  }

 private:
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  static constexpr uint32_t kBases = kIsHalf ? 0x64006400 : 0x43004300;  // 1,024 or 128, twice

  uint32_t offset_;
};

/// Decodes kCount runs for each lane. A whole warp must use it together.
template <class T, class Format, int kCount, Pairing kPairing = Pairing::kNeighbours>
class RunDequantizer {
 public:
  /// A lane that is not live multiplies its codes by 0.
  __device__ __forceinline__ RunDequantizer(DType dtype, const PendingScales<kCount>& scales,
                                            bool is_live = true)
      : is_live_(is_live) {
    scales.template convert<Format>(dtype, scales_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (kIsPowerOfTwo) {
        constexpr bool kIsHalf = std::is_same_v<T, Half>;
        const uint32_t exponent = scales.bits(i) + (kIsHalf ? 15U + 14 : 127U + 126) - 127;
        scales_[i].factor = float_from_bits(scales.bits(i));
        pairs_[i] = (is_live ? exponent : 0) * (kIsHalf ? 0x04000400 : 0x00800080);
        is_exact_ &= exponent - 1 < (kIsHalf ? 30 : 254);
      } else if constexpr (std::is_same_v<Exact, T>) {
        const float whole = is_live ? scales_[i].factor * Own::kUnit : 0;
        pairs_[i] = narrow_pair<T>(whole, whole);
        is_exact_ &= widen(T{static_cast<uint16_t>(pairs_[i])}) - whole == 0;  // NaN after overflow
      }
    }
  }

  /// Calls visit(decode) once. decode(i, codes, take) calls take(v, vector) with each eight values
  /// of the i-th run, in the order of their pairs.
  template <class Visit>
  __device__ __forceinline__ void with_dequantizer(Visit visit) const {
    if constexpr (std::is_same_v<Exact, T>) {
      if (ballot(!is_exact_) == 0) [[likely]] {
        return visit(dequantizer_with([this](uint32_t pair, int i) {
          return multiply_add_pairs<T>(pair, pairs_[i], 0x80008000);
        }));
      }
    }
    visit(dequantizer_with([this](uint32_t pair, int i) {
      const float kept = scales_[i].factor;
      const float factor = !is_live_ ? 0 : !kIsPowerOfTwo ? kept : E8m0::value(bits_of_float(kept));
      return narrow_pair<T>(widen(Exact{static_cast<uint16_t>(pair)}) * Own::kUnit * factor,
                            widen(Exact{static_cast<uint16_t>(pair >> 16)}) * Own::kUnit * factor);
    }));
  }

 private:
  using Own = Pairs<typename Format::Code, T, kPairing>;
  using Exact = typename Own::Exact;
  /// These scales need only their exponent moved.
  static constexpr bool kIsPowerOfTwo = std::is_same_v<typename Format::Code, E2m1> &&
                                        std::is_same_v<typename Format::ByteScale, E8m0> &&
                                        !Format::kInfo.takes_float_scales;

  template <class Scaled>
  __device__ __forceinline__ auto dequantizer_with(Scaled scaled) const {
    return [this, scaled](int i, const RunCodes<Format>& codes, auto take) {
      const Own pairs(scales_[i].zero);
      const auto word = [&](int pair) { return scaled(pairs.at(codes, pair), i); };
#pragma unroll
      for (int v = 0; v < kRun / 8; ++v)
        take(v, uint4{word(4 * v), word(4 * v + 1), word(4 * v + 2), word(4 * v + 3)});
    };
  }

  Scale scales_[kCount];  // e8m0 that is a format's only kind stays a byte, until it is needed
  uint32_t pairs_[kCount];
  bool is_live_;
  bool is_exact_ = true;
};

}  // namespace tokenyard::detail::cuda
