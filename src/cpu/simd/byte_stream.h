// This multiplies rows of 8-bit codes by a few inputs, and scales each block's sum.
#pragma once

#include "cpu/simd/stretch.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// The stretch must be whole runs, which each lie within a block.
template <class Code>
class ByteRows {
 public:
  static constexpr float kGain = Codes<Code>::kGain;

  ByteRows(const PackedArgs& weight, const Stretch& in) : weight_(weight), in_(in) {}

  template <int kRows, int kInputs>
  void add(int row, const RowScales (&scales)[kRows], Floats (&sums)[kRows * kInputs]) const {
    const uint8_t* codes = weight_.codes + row * weight_.stride + in_.col;
    int64_t col = 0;
    int64_t end = weight_.block_cols - in_.col % weight_.block_cols;
    for (int block = 0; block < in_.blocks; ++block, end += weight_.block_cols) {
      Floats own[kRows * kInputs] = {};
      for (const int64_t last = smaller<int64_t>(end, in_.size_k); col < last; col += kRun)
        add_run<kRows, kInputs>(codes, col, own);
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kInputs; ++i)
        sums[i] = multiply_add(own[i], splat(scales[i / kInputs].factor(block)), sums[i]);
    }
  }

 private:
  template <int kRows, int kInputs>
  [[gnu::always_inline]] void add_run(const uint8_t* codes, int64_t start, Floats* sums) const {
    for (int line = 0; line < kRows * kRun; line += kCacheLine)
      prefetch(codes, kRowsAhead * weight_.stride + start * kRows + line);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int col = 0; col < kRun; col += 2 * kLanes) {
        Floats first;
        Floats second;
        Codes<Code>::dequantize(codes + r * weight_.stride + start + col, first, second);
#pragma GCC unroll 4
        for (int i = 0; i < kInputs; ++i) {
          const float* x = in_.values[i] + start + col;
          Floats& sum = sums[r * kInputs + i];
          sum = multiply_add(second, load<Floats>(x + kLanes),
                             multiply_add(first, load<Floats>(x), sum));
        }
      }
    }
  }

  const PackedArgs& weight_;
  const Stretch& in_;
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
