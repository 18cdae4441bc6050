// This dequantises packed weights. core/formats/codes.h says what the codes mean.
#pragma once

#include "cpu/simd/floats.h"
#include "cpu/simd/math.h"
#include "cpu/simd/products.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

// A format is made from a run's factor and zero. Its dequantize() gives the values of 2 * kLanes
// codes, divided by kGain, and also by the factor unless kAppliesFactor. Four-bit codes come as the
// even columns and then the odd ones.

template <class Code>
class Codes;

template <>
class Codes<E4m3> {
 public:
  using Code = E4m3;
  /// Placed in a float16, e4m3 is this much too small.
  static constexpr float kGain = 256;
  static constexpr bool kAppliesFactor = false;

  Codes(float, uint32_t) {}

  static void dequantize(const uint8_t* codes, Floats& first, Floats& second) {
    const FullShorts shifted = signed_bytes_as_shorts(codes) << 7;
    // The spare bit of the exponent holds a copy of the sign, and only NaN carries into it.
    const auto halves = cast_bits<Words>(shifted ^ ((shifted + 0x80) & 0x4000));
    first = widen_halves(half_of(halves, 0));
    second = widen_halves(half_of(halves, 1));
  }
};

template <>
class Codes<SInt8> {
 public:
  using Code = SInt8;
  static constexpr float kGain = 1;
  static constexpr bool kAppliesFactor = false;

  Codes(float, uint32_t) {}

  static void dequantize(const uint8_t* codes, Floats& first, Floats& second) {
    first = __builtin_convertvector(signed_bytes_as_ints(codes), Floats);
    second = __builtin_convertvector(signed_bytes_as_ints(codes + kLanes), Floats);
  }
};

/// Values::at looks at the low four bits of each lane.
template <class Values>
class NibbleCodes {
 public:
  using Code = typename Values::Code;
  static constexpr float kGain = 1;
  static constexpr bool kAppliesFactor = true;

  NibbleCodes(float factor, uint32_t zero) : values_(factor, zero) {}

  void dequantize(const uint8_t* codes, Floats& even, Floats& odd) const {
    const Words bytes = bytes_as_words(codes);
    even = values_.at(bytes);
    odd = values_.at(bytes >> 4);
  }

 private:
  Values values_;
};

#if defined(__AVX512BW__)
// One shuffle looks codes up in a register of all sixteen values.

struct ValueTable {
  Floats table;

  [[nodiscard]] Floats at(Words codes) const {
    return _mm512_maskz_permutexvar_ps(0xffff, cast_bits<__m512i>(codes), table);
  }
};

struct E2m1Values : ValueTable {
  using Code = E2m1;

  E2m1Values(float factor, uint32_t)
      : ValueTable{Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6} *
                   factor} {}
};

struct UInt4Values : ValueTable {
  using Code = UInt4;

  UInt4Values(float factor, uint32_t zero)
      : ValueTable{load<Floats>(kByZero.values[zero]) * factor} {}

  struct Tables {
    alignas(kCacheLine) float values[16][16];
  };
  static constexpr Tables kByZero = [] {
    Tables tables{};
    for (int zero = 0; zero < 16; ++zero) {
      for (int code = 0; code < 16; ++code)
        tables.values[zero][code] = static_cast<float>(code - zero);
    }
    return tables;
  }();
};
#else
struct E2m1Values {
  using Code = E2m1;

  float factor;

  E2m1Values(float scale, uint32_t) : factor(scale) {}

  [[nodiscard]] Floats at(Words codes) const {
#if defined(__AVX2__)
    const Floats size = _mm256_permutevar8x32_ps(Floats{0, 0.5, 1, 1.5, 2, 3, 4, 6} * factor,
                                                 cast_bits<__m256i>(codes));
#else
    const auto low = cast_bits<Ints>(codes & 7);
    const Floats size =
        cast_bits<Floats>(low < 2 ? -low & (126 << 23) : (low << 22) + (126 << 23)) * factor;
#endif
    return cast_bits<Floats>(cast_bits<Words>(size) ^ (codes << 28 & 0x80000000));
  }
};

struct UInt4Values {
  using Code = UInt4;

  float factor;
  uint32_t zero;

  UInt4Values(float scale, uint32_t middle) : factor(scale), zero(middle) {}

  [[nodiscard]] Floats at(Words codes) const {
    return __builtin_convertvector(cast_bits<Ints>((codes & 15) - zero), Floats) * factor;
  }
};
#endif

template <>
class Codes<E2m1> : public NibbleCodes<E2m1Values> {
  using NibbleCodes::NibbleCodes;
};

template <>
class Codes<UInt4> : public NibbleCodes<UInt4Values> {
  using NibbleCodes::NibbleCodes;
};

/// Byte 0 is a subnormal and 255 is NaN, and both have the top bit of the mantissa.
inline void from_e8m0(const void* scales, float* out, int64_t count) {
  const auto* bytes = static_cast<const uint8_t*>(scales);
  const auto widen = [](Words words) {
    return words << 23 | (cast_bits<Words>(words - 1 >= 254) & 1U << 22);
  };
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes)
    store(out + first, widen(bytes_as_words(bytes + first)));
  if (first == count) return;
  uint8_t rest[kBytes];
  store(rest, load_some(bytes + first, count - first));
  store(out + first, widen(bytes_as_words(rest)));
}

inline void from_e4m3(const void* scales, float* out, int64_t count) {
  const auto* bytes = static_cast<const uint8_t*>(scales);
  for (int64_t first = 0; first < count; first += 2 * kLanes) {
    uint8_t rest[kBytes];
    const bool is_whole = first + 2 * kLanes <= count;
    if (!is_whole) store(rest, load_some(bytes + first, count - first));
    Floats low;
    Floats high;
    Codes<E4m3>::dequantize(is_whole ? bytes + first : rest, low, high);
    store(out + first, low * Codes<E4m3>::kGain);
    if (first + kLanes < count) store(out + first + kLanes, high * Codes<E4m3>::kGain);
  }
}

template <class ByteScale>
constexpr ToFloats kWidenBytes = nullptr;
template <>
inline constexpr ToFloats kWidenBytes<E8m0> = from_e8m0;
template <>
inline constexpr ToFloats kWidenBytes<E4m3Scale> = from_e4m3;

/// These are the scales of some runs of a row.
class RowScales {
 public:
  static constexpr int kMost = PackedArgs::kMostColumns / 8;

  static int64_t first_of(const PackedArgs& weight, int64_t row) {
    return (weight.block_rows > 1 ? row / weight.block_rows : row) * weight.scale_stride;
  }

  /// The columns lie in the blocks from `first_block` on, which the other functions number from 0.
  void read(const PackedArgs& weight, int row, int first_block, int blocks) {
    const int64_t index = first_of(weight, row) + first_block;
    weight.widener.to_floats(weight.scales + index * weight.widener.bytes, factors_, blocks);
    for (int i = 0; weight.row_scales != nullptr && i < blocks; i += kLanes)
      store(factors_ + i, load<Floats>(factors_ + i) * weight.row_scales[row]);
    zeros_ = weight.zeros != nullptr ? weight.zeros + index : kUsual.zeros;
  }

  [[nodiscard]] float factor(int64_t block) const { return factors_[block]; }
  [[nodiscard]] uint32_t zero(int64_t block) const { return zeros_[block] & 15U; }
  /// A vector may be loaded from any of these.
  [[nodiscard]] const float* factors() const { return factors_; }

  /// This writes each block's zero to all four bytes of a word.
  void spread_zeros(int blocks, uint32_t* out) const {
    for (int first = 0; first < blocks; first += kLanes) {
      uint8_t rest[kBytes];
      const bool is_whole = first + kLanes <= blocks;
      if (!is_whole) store(rest, load_some(zeros_ + first, blocks - first));
      store(out + first, (bytes_as_words(is_whole ? zeros_ + first : rest) & 15) * 0x01010101);
    }
  }

 private:
  struct Usual {
    uint8_t zeros[kMost];
  };
  static constexpr Usual kUsual = [] {
    Usual usual{};
    for (uint8_t& zero : usual.zeros) zero = UInt4::kDefaultZero;
    return usual;
  }();

  alignas(kCacheLine) float factors_[kMost + kLanes];
  const uint8_t* zeros_;
};

/// This gives the first block of each run from `col` on, and numbers that of `col` as 0.
class BlockOfRun {
 public:
  BlockOfRun(const PackedArgs& weight, int col)
      : size_(weight.block_cols), left_(size_ - col % size_) {}

  int next() {
    const int own = block_;
    for (left_ -= kRun; left_ <= 0; left_ += size_) ++block_;
    return own;
  }

 private:
  int size_;
  int left_;
  int block_ = 0;
};

/// This dequantises one run of a row, whose first scale is that of `block`.
template <class Format>
class RunOf : public Codes<typename Format::Code> {
 public:
  RunOf(const RowScales& scales, int64_t block)
      : Codes<typename Format::Code>(scales.factor(block), scales.zero(block)) {}

  /// This gives the values from the run's column `col` on.
  void at(const uint8_t* run, int col, Floats& first, Floats& second) const {
    this->dequantize(run + col / Format::kPerByte, first, second);
  }
};

template <class Format>
  requires kHasTwoScales<Format>
class RunOf<Format> : public Codes<typename Format::Code> {
 public:
  RunOf(const RowScales& scales, int64_t block)
      : Codes<typename Format::Code>(1, 0),
        factors_{scales.factor(block), scales.factor(block + 1)} {}

  void at(const uint8_t* run, int col, Floats& first, Floats& second) const {
    this->dequantize(run + col / Format::kPerByte, first, second);
#if defined(__AVX512BW__)
    const Floats factors = _mm512_mask_blend_ps(0xff00, splat(factors_[0]), splat(factors_[1]));
#else
    const Floats factors = splat(factors_[col / (kRun / 2)]);
#endif
    first *= factors, second *= factors;
  }

 private:
  float factors_[2];
};

template <class Format>
struct ExactWriter {
  using Element = typename Format::Element;

  static void write(Element* out, Floats first, Floats second) {
    write_floats<Format>(out, first);
    write_floats<Format>(out + kLanes, second);
  }
};

template <class Own, class Writer>
void dequantize(const PackedArgs& weight, int row, int col, int count, void* values) {
  const int first_block = col / weight.block_cols;
  RowScales scales;
  scales.read(weight, row, first_block, (col + count - 1) / weight.block_cols - first_block + 1);
  BlockOfRun blocks(weight, col);
  const uint8_t* codes = weight.codes + row * weight.stride + col / Own::Code::kPerByte;
  auto* out = static_cast<typename Writer::Element*>(values);
  for (const int end = col + count; col < end; col += kRun, codes += Own::Code::kRunBytes) {
    const int block = blocks.next();
    const float factor = scales.factor(block);
    const Own format(scales, block);
#pragma GCC unroll 4
    for (int i = 0; i < kRun; i += 2 * kLanes, out += 2 * kLanes) {
      Floats first;
      Floats second;
      format.at(codes, i, first, second);
      if constexpr (Own::Code::kPerByte == 2) zip(first, second);
      // The gain comes first, as the factor times the gain could overflow.
      const auto scaled = [&](Floats part) {
        return Own::kAppliesFactor ? part : part * Own::kGain * factor;
      };
      Writer::write(out, scaled(first), scaled(second));
    }
  }
}

/// This writes the values of some runs before they are scaled. It reads only `bytes` of codes.
template <class Code>
void widen_codes(const uint8_t* codes, int bytes, float* out) {
  const Codes<Code> format(1, 0);
  constexpr int kStep = 2 * kLanes / Code::kPerByte;
  for (int done = 0; done < bytes; done += kStep, out += 2 * kLanes) {
    uint8_t rest[kBytes];
    if (bytes - done < kStep) store(rest, load_some(codes + done, bytes - done));
    Floats first;
    Floats second;
    format.dequantize(bytes - done < kStep ? rest : codes + done, first, second);
    if constexpr (Code::kPerByte == 2) zip(first, second);
    store(out, first * format.kGain);
    store(out + kLanes, second * format.kGain);
  }
}

/// This serves any columns and blocks. A block's last vector runs over, and the next overwrites it.
template <class Format>
void dequantize_any(const PackedArgs& weight, int row, int col, int count, float* out) {
  using Code = typename Format::Code;
  float codes[PackedArgs::kMostColumns + 4 * kLanes];
  const int skipped = col % Code::kPerByte;
  widen_codes<Code>(weight.codes + row * weight.stride + col / Code::kPerByte,
                    multiples(skipped + count, Code::kPerByte), codes);
  const int size = weight.block_cols;
  const int first_block = col / size;
  const int blocks = (col + count - 1) / size - first_block + 1;
  RowScales scales;
  for (int block = 0, done = 0; block < blocks; ++block) {
    const int own = block % RowScales::kMost;
    if (own == 0)
      scales.read(weight, row, first_block + block, smaller(blocks - block, RowScales::kMost));
    const float factor = scales.factor(own);
    const auto zero = static_cast<float>(Format::kInfo.has_zeros ? scales.zero(own) : 0);
    const int end = done + smaller(block == 0 ? size - col % size : size, count - done);
    for (; done < end; done += kLanes)
      store(out + done, (load<Floats>(codes + skipped + done) - zero) * factor);
    done = end;
  }
}

template <class Writer>
constexpr auto kDequantize =
    by_format(Formats{}, []<class F>(F) { return &dequantize<RunOf<F>, Writer>; });

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
