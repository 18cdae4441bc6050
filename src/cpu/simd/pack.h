// These widen stored floats of each type into vectors for arithmetic, and round them back.
#pragma once

#include "cpu/simd/vector.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

// A format says how one register of stored elements becomes kParts registers of wide ones.

template <class T, class V>
struct PlainFormat {
  using Element = T;
  using Wide = T;
  using Vector = V;
  static constexpr int kParts = 1;
  static constexpr int kCount = kBytes / sizeof(T);

  static constexpr int column(int, int lane) { return lane; }
  static V widen(Words words, int) { return cast_bits<V>(words); }
  static Words narrow(V values, V) { return cast_bits<Words>(values); }
};

using Float32 = PlainFormat<float, Floats>;
using Float64 = PlainFormat<double, Doubles>;

struct ShortFormat {
  using Element = uint16_t;
  using Wide = float;
  using Vector = Floats;
  static constexpr int kParts = 2;
  static constexpr int kCount = kBytes / 2;
};

struct Float16 : ShortFormat {
  static constexpr int column(int part, int lane) { return part * kLanes + lane; }

  static Floats widen_in_order(Shorts values) { return widen_halves(values); }
  static Shorts narrow_in_order(Floats values) { return narrow_to_halves(values); }
  static Floats widen(Words words, int part) { return widen_halves(half_of(words, part)); }
  static Words narrow(Floats low, Floats high) {
    return join(narrow_to_halves(low), narrow_to_halves(high));
  }
};

/// The parts are the even and the odd columns, which a shift and a mask give without a shuffle.
struct BFloat16 : ShortFormat {
  static constexpr int column(int part, int lane) { return lane * 2 + part; }

  static Floats widen_in_order(Shorts values) {
    return cast_bits<Floats>(shorts_as_words(values) << 16);
  }
  static Shorts narrow_in_order(Floats values) {
    return __builtin_convertvector(round_to_bfloat16(values) >> 16, Shorts);
  }

  static Floats widen(Words words, int part) {
    return cast_bits<Floats>(part == 0 ? words << 16 : words & 0xffff0000);
  }

  static Words narrow(Floats even, Floats odd) {
    return round_to_bfloat16(even) >> 16 | (round_to_bfloat16(odd) & 0xffff0000);
  }
};

/// A Pack is up to Format::kCount adjacent columns, widened. Missing ones are zero.
template <class Format>
struct Pack {
  using Element = typename Format::Element;
  using Wide = typename Format::Wide;
  using Vector = typename Format::Vector;
  static constexpr int kPerPart = Format::kCount / Format::kParts;

  Vector parts[Format::kParts];

  /// This builds a pack a part at a time. Copied whole, it would pass through memory.
  template <class Part>
  static Pack of(Part part) {
    if constexpr (Format::kParts == 1) {
      return {{part(0)}};
    } else {
      return {{part(0), part(1)}};
    }
  }

  static Pack zero() {
    return of([](int) { return Vector{}; });
  }

  static Pack read(const void* row, int64_t first, int64_t count = Format::kCount) {
    const Element* in = static_cast<const Element*>(row) + first;
    const auto words =
        count >= Format::kCount ? load<Words>(in) : load_some(in, count * sizeof(Element));
    return of([&](int part) { return Format::widen(words, part); });
  }

  /// This reads values that are already wide.
  static Pack read_wide(const void* row, int64_t first, int64_t count) {
    return of([&](int part) { return gather(static_cast<const Wide*>(row) + first, count, part); });
  }

  void write(void* row, int64_t first, int64_t count = Format::kCount) const {
    Element* out = static_cast<Element*>(row) + first;
    if (count >= Format::kCount) return store(out, narrow());
    store_some(out, narrow(), count * sizeof(Element));
  }

  [[nodiscard]] Words narrow() const { return Format::narrow(parts[0], parts[Format::kParts - 1]); }

  // These two keep a whole pack as it is, in the format's own order.
  void save(void* wide, int64_t first) const {
    for (int part = 0; part < Format::kParts; ++part)
      store(static_cast<Wide*>(wide) + first + part * kPerPart, parts[part]);
  }
  static Pack restore(const void* wide, int64_t first) {
    return of([&](int part) {
      return load<Vector>(static_cast<const Wide*>(wide) + first + part * kPerPart);
    });
  }

  void operator+=(Pack other) {
    *this = of([&](int part) { return parts[part] + other.parts[part]; });
  }
  Pack operator*(Wide factor) const {
    return of([&](int part) { return parts[part] * factor; });
  }
  Pack operator*(Pack other) const {
    return of([&](int part) { return parts[part] * other.parts[part]; });
  }

 private:
  [[gnu::noinline]] static Vector gather(const Wide* in, int64_t count, int part) {
    Vector vector{};
    for (int lane = 0; lane < kPerPart; ++lane) {
      if (Format::column(part, lane) < count) vector[lane] = in[Format::column(part, lane)];
    }
    return vector;
  }
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
