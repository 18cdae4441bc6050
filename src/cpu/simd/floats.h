// Any stored float type as float32 vectors in column order, for loops that do more than sum.
#pragma once

#include "cpu/simd/pack.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This reads kLanes elements from `in`.
template <class Format>
Floats read_floats(const typename Format::Element* in) {
  if constexpr (sizeof(typename Format::Element) == 2) {
    return Format::widen_in_order(load<Shorts>(in));
  } else if constexpr (sizeof(typename Format::Element) == 4) {
    return load<Floats>(in);
  } else {
    Floats values{};
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = static_cast<float>(in[lane]);
    return values;
  }
}

/// This reads fewer than kLanes elements, and then zeros.
template <class Format>
Floats read_some_floats(const typename Format::Element* in, int64_t count) {
  if constexpr (sizeof(*in) == 2) {
    return Format::widen_in_order(half_of(load_some(in, count * sizeof(*in)), 0));
  } else if constexpr (sizeof(*in) == 4) {
    return cast_bits<Floats>(load_some(in, count * sizeof(*in)));
  } else {
    Floats values{};
    for (int lane = 0; lane < count; ++lane) values[lane] = static_cast<float>(in[lane]);
    return values;
  }
}

template <class Format>
void write_floats(typename Format::Element* out, Floats values) {
  if constexpr (sizeof(typename Format::Element) == 2) {
    store(out, Format::narrow_in_order(values));
  } else if constexpr (sizeof(typename Format::Element) == 4) {
    store(out, values);
  } else {
    for (int lane = 0; lane < kLanes; ++lane) out[lane] = values[lane];
  }
}

template <class Format>
void to_floats(const void* row, float* out, int64_t width) {
  using Element = typename Format::Element;
  const auto* in = static_cast<const Element*>(row);
  int64_t first = 0;
  for (; first + kLanes <= width; first += kLanes)
    store(out + first, read_floats<Format>(in + first));
  if (first < width) store(out + first, read_some_floats<Format>(in + first, width - first));
}

template <class Format>
void from_floats(const float* in, void* row, int64_t width) {
  using Element = typename Format::Element;
  auto* out = static_cast<Element*>(row);
  int64_t first = 0;
  for (; first + kLanes <= width; first += kLanes)
    write_floats<Format>(out + first, load<Floats>(in + first));
  if (first == width) return;
  Element padded[kLanes];
  write_floats<Format>(padded, load<Floats>(in + first));
  __builtin_memcpy(out + first, padded, (width - first) * sizeof(Element));
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
