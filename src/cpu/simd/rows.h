// These are the loops of spread and reduce. kernels.h says what each one does.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/pack.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// A sum fetches each row this far ahead. It takes a line of each by turns, which keeps the most
/// loads in flight.
constexpr int kPrefetchBytes = 512;

/// After so many columns, a dot product's partial sums move to a double, which bounds its error.
constexpr int64_t kColumnsPerFlush = 4096;

/// This sums kPacks packs from column `first` on. All rows advance together and the sums stay in
/// registers. Unless `kIsWhole`, there is one, which may be short.
template <class Format, int kPacks, bool kIsWhole>
[[gnu::always_inline]] inline void sum_packs(const SumArgs& args,
                                             const typename Format::Wide* weights, int64_t first) {
  using P = Pack<Format>;
  const int64_t count = kIsWhole ? Format::kCount : args.width - first;
  const auto column = [&](int pack) { return first + pack * Format::kCount; };
  P sums[kPacks];
#pragma GCC unroll 4
  for (int p = 0; p < kPacks; ++p)
    sums[p] = args.resumes ? P::restore(args.carry, column(p)) : P::zero();
  for (int term = 0; term < args.count; ++term) {
#pragma GCC unroll 4
    for (int p = 0; p < kPacks; ++p)
      sums[p] += P::read(args.rows[term], column(p), count) * weights[term];
    for (int line = 0; line < kPacks * kBytes; line += kCacheLine) {
      prefetch(args.rows[term], first * sizeof(typename Format::Element) + line + kPrefetchBytes);
    }
  }
#pragma GCC unroll 4
  for (int p = 0; p < kPacks; ++p) {
    if (args.addend != nullptr) sums[p] += P::read_wide(args.addend, column(p), count);
    if (kIsWhole && args.out != nullptr && args.is_non_temporal && to_next_line(args.out) == 0) {
      store_non_temporal(static_cast<typename Format::Element*>(args.out) + column(p),
                         sums[p].narrow());
    } else if (args.out != nullptr) {
      sums[p].write(args.out, column(p), count);
    } else {
      sums[p].save(args.carry, column(p));
    }
  }
}

template <class Format>
void sum(const SumArgs& given) {
  const SumArgs args = given;  // The stores below cannot change this copy.
  constexpr int kPacks = kCacheLine / kBytes;
  typename Format::Wide weights[SumArgs::kMaxTerms];
  for (int term = 0; term < args.count; ++term)
    weights[term] = static_cast<typename Format::Wide>(args.weights[term]);
  int64_t first = 0;
  for (; first + kPacks * Format::kCount <= args.width; first += kPacks * Format::kCount) {
    sum_packs<Format, kPacks, true>(args, weights, first);
  }
  for (; first < args.width; first += Format::kCount)
    sum_packs<Format, 1, false>(args, weights, first);
}

template <class Format>
void scale(const void* x, double weight, void* out, int64_t width) {
  const auto factor = static_cast<typename Format::Wide>(weight);
  for (int64_t first = 0; first < width; first += Format::kCount) {
    (Pack<Format>::read(x, first, width - first) * factor).write(out, first, width - first);
  }
}

template <class Format>
void scale_non_temporal(const void* x, double weight, void* out, int64_t width,
                        const void* upcoming) {
  using Element = typename Format::Element;
  constexpr int64_t kPerLine = kCacheLine / sizeof(Element);
  const auto factor = static_cast<typename Format::Wide>(weight);
  auto* to = static_cast<Element*>(out);
  const int64_t begin = width < 2 * kPerLine ? width : to_next_line(out) / int64_t{sizeof(Element)};
  const int64_t end = begin + (width - begin) / kPerLine * kPerLine;
  scale<Format>(x, weight, out, begin);
  for (int64_t line = begin; line < end; line += kPerLine) {
    prefetch(upcoming, line * sizeof(Element));
    for (int64_t first = line; first < line + kPerLine; first += Format::kCount) {
      store_non_temporal(to + first, (Pack<Format>::read(x, first) * factor).narrow());
    }
  }
  scale<Format>(static_cast<const Element*>(x) + end, weight, to + end, width - end);
}

inline void copy_non_temporal(const void* in, void* out, int64_t bytes) {
  const auto* from = static_cast<const char*>(in);
  auto* to = static_cast<char*>(out);
  const int64_t begin = bytes < 2 * kCacheLine ? bytes : to_next_line(out);
  const int64_t end = begin + (bytes - begin) / kCacheLine * kCacheLine;
  __builtin_memcpy(to, from, begin);
  for (int64_t at = begin; at < end; at += kBytes)
    store_non_temporal(to + at, load<Words>(from + at));
  __builtin_memcpy(to + end, from + end, bytes - end);
}

template <class Format>
double dot(const void* a, const void* b, int64_t width) {
  using P = Pack<Format>;
  constexpr int kPacks = 4 / Format::kParts;  // Independent sums hide the adder's latency.
  double result = 0;
  for (int64_t first = 0; first < width;) {
    const int64_t end = width - first < kColumnsPerFlush ? width : first + kColumnsPerFlush;
    P sums[kPacks];
    for (P& pack : sums) pack = P::zero();
    while (first + kPacks * Format::kCount <= end) {
      for (int p = 0; p < kPacks; ++p, first += Format::kCount)
        sums[p] += P::read(a, first) * P::read(b, first);
    }
    for (; first < end; first += Format::kCount)
      sums[0] += P::read(a, first, end - first) * P::read(b, first, end - first);
    typename Format::Vector lanes{};
    for (const P& pack : sums) {
      for (const auto& part : pack.parts) lanes += part;
    }
    result += total<typename Format::Wide>(lanes);
  }
  return result;
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
