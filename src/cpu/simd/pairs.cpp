// These multiply bfloat16 where instructions take it in pairs. They treat subnormal values, which
// are below 1.2e-38, as zero.
#include "cpu/simd/formats.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/stream.h"
#include "cpu/simd/words.h"

#if defined(__AMX_BF16__)
#include "cpu/simd/tiles.h"
#endif

namespace tokenyard::detail::simd::TOKENYARD_ISA {

struct PairProducts {
  using Word = float;
  using Vector = Floats;
  using Element = uint16_t;
  static constexpr int kCount = BFloat16::kCount;

  static Floats broadcast(const void* word) {
    return cast_bits<Floats>(load<uint32_t>(word) + Words{});
  }
  static Floats add(Floats accumulators, Floats a, Floats b) {
    return multiply_add_pairs(a, b, accumulators);
  }
  static Floats read(const void* row, int64_t first, int64_t count) {
    const Element* in = static_cast<const Element*>(row) + first;
    return cast_bits<Floats>(count >= kCount ? load<Words>(in)
                                             : load_some(in, count * sizeof(Element)));
  }
};

struct PairWriter {
  using Element = uint16_t;

  static void write(Element* out, Floats first, Floats second) {
    store(out, _mm512_cvtne2ps_pbh(second, first));
  }
};

inline void to_pairs(const void* values, int count, void* words) {
  for (int i = 0; i < count; i += PairProducts::kCount)
    store(static_cast<uint16_t*>(words) + i, PairProducts::read(values, i, count - i));
}

inline void to_strips_of_pairs(const void* const* rows, int count, void* panel, int strip_stride) {
  const auto* const even = static_cast<const uint16_t*>(rows[0]);
  const auto* const odd = static_cast<const uint16_t*>(rows[1]);
  auto* out = static_cast<float*>(panel);
  for (int col = 0; col < count; col += kStrip, out += strip_stride) {
    const auto read = [&](const uint16_t* row) {
      return shorts_as_words(count - col >= kStrip
                                 ? load<Shorts>(row + col)
                                 : half_of(load_some(row + col, (count - col) * sizeof(*row)), 0));
    };
    store(out, read(even) | read(odd) << 16);
  }
}

constexpr ProductKernels kKernels{
    .values_per_word = 2,
    .stores_words = true,
#if defined(__AMX_BF16__)
    .block_lines = kTileLines,
#else
    .block_lines = kBlockLines,
#endif
    .to_words = to_pairs,
    .to_strips = to_strips_of_pairs,
    .transpose = transpose<float>,
#if defined(__AMX_BF16__)
    .multiply_panel = multiply_panel_in_tiles,
#else
    .multiply_panel = multiply_panel<PairProducts>,
#endif
    .stream = stream<PairProducts>,
    .stream_transposed = stream_transposed<BFloat16>,
    .dequantize = kDequantize<PairWriter>,
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
