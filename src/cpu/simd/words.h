// These lay values out as the words that panels are made of. products.h says what each one does.
#pragma once

#include "cpu/simd/floats.h"
#include "cpu/simd/products.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This converts `count` values to a strip's width of words, with zeros after them.
template <class Format>
[[gnu::always_inline]] inline void to_strip(const typename Format::Element* in, int count,
                                            typename Format::Wide* out) {
  if constexpr (sizeof(*out) == 8) {
    for (int i = 0; i < kStrip; ++i) out[i] = i < count ? in[i] : 0;
  } else if (count >= kStrip) {
    for (int i = 0; i < kStrip; i += kLanes) store(out + i, read_floats<Format>(in + i));
  } else {
    __builtin_memset(out, 0, kStrip * sizeof(*out));
    to_floats<Format>(in, out, count);
  }
}

template <class Format>
void to_strips(const void* const* rows, int count, void* panel, int strip_stride) {
  const auto* in = static_cast<const typename Format::Element*>(rows[0]);
  auto* out = static_cast<typename Format::Wide*>(panel);
  for (int col = 0; col < count; col += kStrip, out += strip_stride)
    to_strip<Format>(in + col, count - col, out);
}

template <class Format>
void to_words(const void* values, int count, void* words) {
  to_strips<Format>(&values, count, words, kStrip);
}

/// A zip rotates the bits of a word's place by one, so a few rounds swap its line with its lane.
[[gnu::always_inline]] inline void transpose_square(Floats (&lines)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) zip_halves(lines);
}

template <class Word>
void transpose(const void* const* lines, int count, void* out, int out_stride) {
  const auto from = [&](int line, int k) {
    return static_cast<const char*>(lines[line]) + k * sizeof(Word);
  };
  const auto to = [&](int k, int line) { return static_cast<Word*>(out) + k * out_stride + line; };
  if constexpr (sizeof(Word) == 8) {
    for (int k = 0; k < count; ++k) {
      for (int line = 0; line < kStrip; ++line) *to(k, line) = load<Word>(from(line, k));
    }
  } else {
    for (int k = 0; k < count; k += kLanes) {
      for (int line = 0; line < kStrip; line += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(from(line + i, k));
        transpose_square(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) store(to(k + i, line), square[i]);
      }
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
