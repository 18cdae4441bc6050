// Decodes runs of packed weights. core/formats/formats.h says what the codes mean.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/vector.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

// Each format's values(run, first, zero) are those of kLanes codes from `first` on, unscaled.

struct Fp8Codes {
  static constexpr int kRunBytes = 32;

  /// Placed in a float16, e4m3 is 256 times too small. Only NaN carries into the spare bit.
  static Floats values(const uint8_t* run, int first, int32_t) {
    using Bytes [[gnu::vector_size(kLanes)]] = uint8_t;
    const Shorts codes = __builtin_convertvector(load<Bytes>(run + first), Shorts);
    const Shorts size = (codes & 0x7f) << 7;
    return widen_halves((codes & 0x80) << 8 | size | ((size + 0x80) & 0x4000)) * 256;
  }
};

inline Ints nibbles(const uint8_t* run, int first) {
  Words words;
  Words shifts;
  for (int lane = 0; lane < kLanes; ++lane) {
    words[lane] = load<uint32_t>(run + (first + lane) / 8 * 4);
    shifts[lane] = (first + lane) % 8 * 4;
  }
  return cast_bits<Ints>(words >> shifts & 15);
}

struct Mxfp4Codes {
  static constexpr int kRunBytes = 16;

  static Floats values(const uint8_t* run, int first, int32_t) {
    const Ints codes = nibbles(run, first);
    const Ints size = codes & 7;
    const Ints bits = size < 2 ? -size & (126 << 23) : (size << 22) + (126 << 23);
    return cast_bits<Floats>(cast_bits<Words>(bits) | cast_bits<Words>(codes & 8) << 28);
  }
};

struct Int4Codes {
  static constexpr int kRunBytes = 16;

  static Floats values(const uint8_t* run, int first, int32_t zero) {
    return __builtin_convertvector(nibbles(run, first) - zero, Floats);
  }
};

template <class Codes>
void decode_runs(const RunArgs& args) {
  for (int run = 0; run < args.count; ++run) {
#pragma GCC unroll 8
    for (int first = 0; first < 32; first += kLanes) {
      store(args.out + 32 * run + first,
            Codes::values(args.codes + run * Codes::kRunBytes, first, args.zeros[run]) *
                args.factors[run]);
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
