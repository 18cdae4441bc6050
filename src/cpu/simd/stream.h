// Some outputs of a weight times one input. kernels.h says what each function does.
#pragma once

#include "cpu/simd/floats.h"
#include "cpu/simd/math.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// kRows rows share each load of the input, and keep as many streams of weights in flight.
template <class Format, int kRows>
void multiply_rows(const typename Format::Element* weight, int64_t stride, const void* in,
                   int64_t depth, float* out, int out_stride) {
  using P = Pack<Format>;
  Floats sums[kRows][Format::kParts];
#pragma GCC unroll 8
  for (int i = 0; i < kRows * Format::kParts; ++i) sums[i % kRows][i / kRows] = Floats{};
  const auto step = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
    const P x = P::read(in, first, count);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const P w = P::read(weight + row * stride, first, count);
      prefetch(weight + row * stride, first * sizeof(*weight) + 8 * kCacheLine);
      for (int part = 0; part < Format::kParts; ++part)
        sums[row][part] = multiply_add(w.parts[part], x.parts[part], sums[row][part]);
    }
  };
  int64_t first = 0;
  for (; first + Format::kCount <= depth; first += Format::kCount) step(first, Format::kCount);
  if (first < depth) step(first, depth - first);
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row)
    out[row * out_stride] = total<float>(
        Format::kParts == 1 ? sums[row][0] : sums[row][0] + sums[row][Format::kParts - 1]);
}

template <class Format>
void multiply(const StreamArgs& args) {
  constexpr int kRows = 4;
  const auto* weight = static_cast<const typename Format::Element*>(args.weight);
  // Rows that go together lie far apart, so that each stream runs on into its next row.
  const int apart = args.outputs / kRows;
  for (int row = 0; row < apart; ++row) {
    for (int i = 0; i < args.count; ++i)
      multiply_rows<Format, kRows>(weight + row * args.stride, apart * args.stride, args.in[i],
                                   args.depth, args.out[i] + row, apart);
  }
  for (int row = apart * kRows; row < args.outputs; ++row) {
    for (int i = 0; i < args.count; ++i)
      multiply_rows<Format, 1>(weight + row * args.stride, 0, args.in[i], args.depth,
                               args.out[i] + row, 0);
  }
}

template <class Format>
void multiply_transposed(const StreamArgs& args) {
  using Element = typename Format::Element;
  const int whole = args.outputs / kLanes * kLanes;
  for (int i = 0; i < args.count; ++i)
    __builtin_memset(args.out[i], 0, args.outputs * sizeof(float));
  for (int64_t first = 0; first < args.depth; first += kLanes) {
    const int rows = args.depth - first < kLanes ? static_cast<int>(args.depth - first) : kLanes;
    const Element* weight = static_cast<const Element*>(args.weight) + first * args.stride;
    for (int i = 0; i < args.count; ++i) {
      float x[kLanes];
      to_floats<Format>(static_cast<const Element*>(args.in[i]) + first, x, rows);
      for (int col = 0; col < whole; col += kLanes) {
        Floats sum{};
        for (int row = 0; row < rows; ++row) {
          prefetch(weight, ((row + kLanes) * args.stride + col) * sizeof(Element));
          sum = multiply_add(read_floats<Format>(weight + row * args.stride + col), splat(x[row]),
                             sum);
        }
        store(args.out[i] + col, load<Floats>(args.out[i] + col) + sum);
      }
      for (int row = 0; whole < args.outputs && row < rows; ++row) {
        float rest[kLanes];
        to_floats<Format>(weight + row * args.stride + whole, rest, args.outputs - whole);
        for (int col = whole; col < args.outputs; ++col)
          args.out[i][col] += rest[col - whole] * x[row];
      }
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
