// This part of an instruction set's table multiplies matrices. kernels.h has the rules.
//
// These kernels multiply words. A word is a float, a double, or two bfloat16 that are adjacent in
// K.
#pragma once

#include <cstdint>

#include "core/formats/list.h"

namespace tokenyard::detail::simd {

/// This table has a function for each WeightFormat. It is made at compile time, so that no inline
/// function of the formats' headers is compiled for one instruction set.
template <class Function>
struct ByFormat {
  Function of[Formats::kCount] = {};
};

template <class Make, class... Each>
constexpr auto by_format(FormatList<Each...>, Make make) {
  return ByFormat<std::common_type_t<decltype(make(Each{}))...>>{{make(Each{})...}};
}

/// This widens `count` values, and fills the rest of the last vector with zeros.
using ToFloats = void (*)(const void* values, float* out, int64_t count);

struct Widener {
  ToFloats to_floats;
  int bytes;  // A value has so many.
};

/// out[i][o] gets the dot product of in[i] with output o's weights.
struct StreamArgs {
  static constexpr int kMostInputs = 8;
  static constexpr int kMostOutputs = 2048;

  const void* weight;
  int64_t stride;
  int outputs;
  int64_t size_k;
  int count;
  const void* in[kMostInputs];
  float* out[kMostInputs];
};

/// This is one expert of a packed weight, as core/formats/packed.h describes it.
struct PackedArgs {
  /// A call dequantises at most so many columns.
  static constexpr int kMostColumns = 4096;

  const uint8_t* codes;
  int64_t stride;
  const uint8_t* scales;
  /// These two may be null.
  const uint8_t* zeros;
  const float* row_scales;
  int64_t scale_stride;
  Widener widener;  // This widens the scales.
  int block_rows;
  int block_cols;
};

/// These are some bytes of each of some rows.
struct Region {
  const void* data = nullptr;
  int64_t stride = 0;
  int rows = 0;
  int bytes = 0;
};

/// A panel is a row of strips, which each hold [K][kStrip] words.
constexpr int kStrip = 16;
/// Products are summed from zero over this many words, or carried through all of them. Either way,
/// cutting K at its multiples changes no result.
constexpr int kSumWords = 256;

/// accumulators[i][j] gets the sum over k of lines[i][k] * panel[k][j]. It may round `count` up to
/// a block and `width` up to a strip, and read on to a multiple of kStrip words, which must be
/// zeros.
struct PanelArgs {
  const void* lines;
  int64_t line_bytes;  // Lines lie this far apart.
  int count;
  const void* panel;
  int strip_stride;
  int width;
  int size_k;
  void* accumulators;
  int accumulator_stride;
  bool accumulates;
  /// This will be read next, and is fetched meanwhile.
  Region upcoming;
};

/// These are for values of one float type.
struct ProductKernels {
  int values_per_word;
  /// This says whether stored values are words already.
  bool stores_words;
  /// One call of multiply_panel takes at most so many lines.
  int block_lines;

  /// This converts `count` values, and adds zeros up to a multiple of kStrip words.
  void (*to_words)(const void* values, int count, void* words);
  /// This makes one row of a panel from `count` columns of `values_per_word` rows.
  void (*to_strips)(const void* const* rows, int count, void* panel, int strip_stride);
  /// This writes out[k][i] = lines[i][k], for kStrip lines and a multiple of kStrip words.
  void (*transpose)(const void* const* lines, int count, void* out, int out_stride);
  void (*multiply_panel)(const PanelArgs& args);

  // The rest are null for float64.

  /// These are for [out, in] and for [in, out] weights.
  void (*stream)(const StreamArgs& args) = nullptr;
  void (*stream_transposed)(const StreamArgs& args) = nullptr;
  /// This writes whole runs of a row that have their scales as the format expects, as values of
  /// this type, for each WeightFormat.
  ByFormat<void (*)(const PackedArgs& weight, int row, int col, int count, void* out)> dequantize =
      {};
};

// These two add nothing to avx512 but the products of bfloat16.
namespace avx512_bf16 {
extern const ProductKernels kKernels;
}
namespace amx {
extern const ProductKernels kKernels;
}

}  // namespace tokenyard::detail::simd
