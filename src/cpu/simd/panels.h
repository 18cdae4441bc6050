// The product of two widened panels. kernels.h says what it does.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/math.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

/// Keeps kPanelLines by kVectors sums in registers.
template <class S, class V, int kVectors>
void multiply_block(const PanelArgs& args, int line, int col) {
  constexpr int kCount = kBytes / sizeof(S);
  const S* scalars = static_cast<const S*>(args.scalars) + line * args.line_stride;
  const S* vectors = static_cast<const S*>(args.vectors) + col;
  V sums[kPanelLines][kVectors] = {};
  for (int k = 0; k < args.depth; ++k) {
    V in[kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) in[v] = load<V>(vectors + k * kPanelStride + v * kCount);
#pragma GCC unroll 8
    for (int i = 0; i < kPanelLines; ++i) {
      const V scalar = scalars[i * args.line_stride + k * args.depth_stride] - V{};
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add(scalar, in[v], sums[i][v]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kPanelLines * kVectors; ++i) {
    S* out = static_cast<S*>(args.sums) + (line + i / kVectors) * kPanelStride + col +
             i % kVectors * kCount;
    store(out, load<V>(out) + sums[i / kVectors][i % kVectors]);
  }
}

template <class S, class V>
void multiply_panels(const PanelArgs& args) {
  constexpr int kCount = kBytes / sizeof(S);
  for (int col = 0; col < args.width; col += 2 * kCount) {
    for (int line = 0; line < args.lines; line += kPanelLines) {
      args.width - col > kCount ? multiply_block<S, V, 2>(args, line, col)
                                : multiply_block<S, V, 1>(args, line, col);
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
