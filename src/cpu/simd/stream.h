// These multiply some outputs of a weight by a few inputs. products.h says what each one does.
#pragma once

#include "cpu/simd/floats.h"
#include "cpu/simd/math.h"
#include "cpu/simd/products.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// The registers let so many inputs share one reading of four rows.
constexpr int kRegisterInputs = kRegisters / 8;
/// This holds in each row that is being read.
constexpr int kFetchedBytesAhead = 16 * kCacheLine;

template <class Format>
struct WidenedDots {
  using Element = typename Format::Element;
  static constexpr int kCount = Format::kCount;

  static Pack<Format> read(const void* row, int64_t first, int64_t count) {
    return Pack<Format>::read(row, first, count);
  }
  static Floats add(Floats accumulators, const Pack<Format>& a, const Pack<Format>& b) {
    for (int part = 0; part < Format::kParts; ++part)
      accumulators = multiply_add(a.parts[part], b.parts[part], accumulators);
    return accumulators;
  }
};

/// This takes kRows rows that are `apart` outputs from each other, and up to kInputs inputs.
template <class Dots, int kRows, int kInputs>
void stream_rows(const StreamArgs& args, int row, int apart, int input) {
  if constexpr (kInputs > 1) {
    if (args.count - input < kInputs)
      return stream_rows<Dots, kRows, kInputs - 1>(args, row, apart, input);
  }
  const auto* weight = static_cast<const typename Dots::Element*>(args.weight) + row * args.stride;
  const int64_t stride = apart * args.stride;
  // Later inputs find these rows in the cache, and so fetch the next ones.
  const int64_t ahead = kFetchedBytesAhead + (input > 0 ? args.stride * sizeof(*weight) : 0);
  const void* in[kInputs];
  for (int i = 0; i < kInputs; ++i) in[i] = args.in[input + i];
  Floats accumulators[kRows * kInputs];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kInputs; ++i) accumulators[i] = Floats{};
  const auto step = [&](int64_t first, int64_t count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const auto values = Dots::read(weight + r * stride, first, count);
      prefetch(weight + r * stride + first, ahead);
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i)
        accumulators[r * kInputs + i] =
            Dots::add(accumulators[r * kInputs + i], values, Dots::read(in[i], first, count));
    }
  };
  int64_t first = 0;
  for (; first + Dots::kCount <= args.size_k; first += Dots::kCount) step(first, Dots::kCount);
  if (first < args.size_k) step(first, args.size_k - first);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kInputs; ++i)
    args.out[input + i % kInputs][row + i / kInputs * apart] = total<float>(accumulators[i]);
}

template <class Dots>
void stream(const StreamArgs& args) {
  constexpr int kRows = 4;
  // Rows that go together lie far apart, so that each stream runs on into its next row.
  const int apart = args.outputs / kRows;
  for (int row = 0; row < apart; ++row) {
    for (int i = 0; i < args.count; i += kRegisterInputs)
      stream_rows<Dots, kRows, kRegisterInputs>(args, row, apart, i);
  }
  for (int row = apart * kRows; row < args.outputs; ++row) {
    for (int i = 0; i < args.count; ++i) stream_rows<Dots, 1, 1>(args, row, 0, i);
  }
}

/// This holds some rows of an [in, out] weight, the inputs' values for them, and the accumulators.
struct ColumnAccumulators {
  static constexpr int kRows = 8;

  alignas(
      kCacheLine) float accumulators[StreamArgs::kMostInputs][StreamArgs::kMostOutputs + kLanes];
  float inputs[StreamArgs::kMostInputs][kRows + kLanes];
};

/// These are `count` rows from `first` on, which lie `apart` rows from each other.
struct SpacedRows {
  int64_t first;
  int64_t apart;
  int count;
};

template <class Format, int kInputs>
void stream_columns(const StreamArgs& args, SpacedRows rows, int input, ColumnAccumulators& of) {
  if constexpr (kInputs > 1) {
    if (args.count - input < kInputs)
      return stream_columns<Format, kInputs - 1>(args, rows, input, of);
  }
  using P = Pack<Format>;
  const auto* weight =
      static_cast<const typename Format::Element*>(args.weight) + rows.first * args.stride;
  const int64_t stride = rows.apart * args.stride;
  // What is fetched lies this many outputs on, where the next row's follow a row's last.
  constexpr int kAhead = kFetchedBytesAhead / sizeof(*weight);
  const int64_t ahead = kAhead / args.outputs * args.stride + kAhead % args.outputs;
  const int wraps_from = args.outputs - kAhead % args.outputs;
  const auto step = [&](int col, int count) __attribute__((always_inline)) {
    const int64_t fetched = col + ahead + (col >= wraps_from ? args.stride - args.outputs : 0);
    P accumulators[kInputs];
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) accumulators[i] = P::restore(of.accumulators[input + i], col);
    // A load that hopped from row to row would lead the processor to fetch beyond the last one.
#pragma GCC unroll 8
    for (int r = 0; r < ColumnAccumulators::kRows; ++r) {
      if (r >= rows.count) continue;
      const P values = P::read(weight + r * stride, col, count);
      prefetch(weight + r * stride, fetched * sizeof(*weight));
#pragma GCC unroll 4
      for (int i = 0; i < kInputs; ++i) {
        const Floats x = splat(of.inputs[input + i][r]);
        accumulators[i] = P::of([&](int part) {
          return multiply_add(values.parts[part], x, accumulators[i].parts[part]);
        });
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kInputs; ++i) accumulators[i].save(of.accumulators[input + i], col);
  };
  int col = 0;
  for (; col + Format::kCount <= args.outputs; col += Format::kCount) step(col, Format::kCount);
  if (col < args.outputs) step(col, args.outputs - col);
}

template <class Format>
void stream_transposed(const StreamArgs& args) {
  using Element = typename Format::Element;
  ColumnAccumulators of;
  const int places = multiples(args.outputs, Format::kCount) * Format::kCount;
  for (int i = 0; i < args.count; ++i)
    __builtin_memset(of.accumulators[i], 0, places * sizeof(float));
  // As in `stream`, each of the rows that go together runs on into its next one. An odd distance
  // spreads them over the cache's sets.
  const int64_t apart =
      (args.size_k + ColumnAccumulators::kRows - 1) / ColumnAccumulators::kRows | 1;
  for (int64_t first = 0; first < smaller(apart, args.size_k); ++first) {
    const SpacedRows rows{first, apart,
                          static_cast<int>((args.size_k - first + apart - 1) / apart)};
    for (int i = 0; i < args.count; ++i) {
      Element values[ColumnAccumulators::kRows];
      for (int r = 0; r < rows.count; ++r)
        values[r] = static_cast<const Element*>(args.in[i])[first + r * apart];
      to_floats<Format>(values, of.inputs[i], rows.count);
    }
    for (int i = 0; i < args.count; i += kRegisterInputs)
      stream_columns<Format, kRegisterInputs>(args, rows, i, of);
  }
  for (int i = 0; i < args.count; ++i) {
    for (int place = 0; place < places; ++place) {
      const int own = place % Format::kCount;
      const int col = place - own + Format::column(own / kLanes, own % kLanes);
      if (col < args.outputs) args.out[i][col] = of.accumulators[i][place];
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
