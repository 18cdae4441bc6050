// This multiplies lines by a panel in vector registers. A line's words are broadcast in place.
#pragma once

#include "cpu/simd/fetcher.h"
#include "cpu/simd/math.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

inline Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }

template <class S, class V>
struct PlainProducts {
  using Word = S;
  using Vector = V;

  static V broadcast(const void* word) { return load<S>(word) - V{}; }
  static V add(V accumulators, V a, V b) { return multiply_add(a, b, accumulators); }
};

/// Twelve accumulators hide the latency of two units. A single vector gets them from twice the
/// lines.
constexpr int kRegisterLines = 6;
constexpr int kRegisterVectors = kRegisters / 8;
constexpr int kBlockLines = 2 * kRegisterLines;

/// A block of accumulators starts here.
struct BlockOrigin {
  int line;
  int col;
  int first_k;
};

/// This keeps kLines by kVectors accumulators in registers, for up to kSumWords of K.
template <class Products, int kLines, int kVectors>
[[gnu::noinline]] void multiply_block(const PanelArgs& args, BlockOrigin at, Fetcher& fetcher) {
  using Word = typename Products::Word;
  using V = typename Products::Vector;
  constexpr int kCount = kBytes / sizeof(Word);
  const char* lines = static_cast<const char*>(args.lines) + at.line * args.line_bytes;
  const int64_t line_bytes = args.line_bytes;
  const Word* columns[kVectors];
  V accumulators[kLines * kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    const int col = at.col + v * kCount;
    columns[v] =
        static_cast<const Word*>(args.panel) + col / kStrip * args.strip_stride + col % kStrip;
  }
#pragma GCC unroll 24
  for (int i = 0; i < kLines * kVectors; ++i) accumulators[i] = V{};
  const int64_t end = smaller(at.first_k + kSumWords, args.size_k);
  for (int64_t k = at.first_k; k < end;) {
    fetcher.step();
#pragma GCC unroll 1
    for (const int64_t pause = smaller(k + kStrip, end); k < pause; ++k) {
      V in[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) in[v] = load<V>(columns[v] + k * kStrip);
#pragma GCC unroll 12
      for (int i = 0; i < kLines; ++i) {
        const V word = Products::broadcast(lines + i * line_bytes + k * sizeof(Word));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v)
          accumulators[i * kVectors + v] =
              Products::add(accumulators[i * kVectors + v], word, in[v]);
      }
    }
  }
  Word* const corner =
      static_cast<Word*>(args.accumulators) + at.line * args.accumulator_stride + at.col;
  const int stride = args.accumulator_stride;
  const bool accumulates = args.accumulates || at.first_k > 0;
#pragma GCC unroll 24
  for (int i = 0; i < kLines * kVectors; ++i) {
    Word* out = corner + i / kVectors * stride + i % kVectors * kCount;
    store(out, accumulates ? load<V>(out) + accumulators[i] : accumulators[i]);
  }
}

template <class Products, int kVectors>
void multiply_columns(const PanelArgs& args, BlockOrigin at, int vectors, Fetcher& fetcher) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors)
      return multiply_columns<Products, kVectors - 1>(args, at, vectors, fetcher);
  } else if (args.count > kRegisterLines) {
    return multiply_block<Products, kBlockLines, 1>(args, at, fetcher);
  }
  for (; at.line < args.count; at.line += kRegisterLines)
    multiply_block<Products, kRegisterLines, kVectors>(args, at, fetcher);
}

template <class Products>
void multiply_panel(const PanelArgs& args) {
  constexpr int kCount = kBytes / sizeof(typename Products::Word);
  const int vectors = multiples(args.width, kCount);
  const int blocks = multiples(vectors, kRegisterVectors);
  const int passes = vectors == 1 ? 1 : blocks * multiples(args.count, kRegisterLines);
  Fetcher fetcher(args.upcoming, passes * multiples(args.size_k, kStrip));
  for (int first_k = 0; first_k < args.size_k; first_k += kSumWords) {
    for (int block = 0, done = 0; block < blocks; ++block) {
      const int own = multiples(vectors - done, blocks - block);
      multiply_columns<Products, kRegisterVectors>(args, {0, done * kCount, first_k}, own, fetcher);
      done += own;
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
