// This is the one rule for where gates and ups lie among the up weight's outputs.
#pragma once

#include "core/common.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

/// A tile covers `size` columns of a result of `width`, from `first` on. Its accumulators, which
/// `place` counts, are laid out as the outputs of a weight with only those columns would be.
struct GatedTile {
  using Layout = Activation::Layout;

  Layout layout;
  int32_t width;
  int32_t first;
  int32_t size;

  [[nodiscard]] TOKENYARD_INLINE int gate_place(int col) const {
    return layout == Layout::kInterleaved ? 2 * col : col;
  }
  /// Without a gate, this is the column's only place.
  [[nodiscard]] TOKENYARD_INLINE int up_place(int col) const {
    return layout == Layout::kInterleaved ? 2 * col + 1
                                          : col + (layout == Layout::kHalves ? size : 0);
  }

  /// This is the weight's output at a place. It may lie beyond the end.
  [[nodiscard]] TOKENYARD_INLINE int32_t output(int place) const {
    return gate_place(first) + place + (is_second_half(place) ? width - size : 0);
  }

  /// This counts the outputs from a place to the end of the gates, the ups or the weight.
  [[nodiscard]] TOKENYARD_INLINE int32_t outputs_left(int place) const {
    return gate_place(width - first) - place + (is_second_half(place) ? size : 0);
  }

  [[nodiscard]] TOKENYARD_INLINE int32_t output_or(int place, int32_t if_beyond) const {
    return outputs_left(place) > 0 ? output(place) : if_beyond;
  }

  /// The outputs make two runs of up to `size`, which start at the places 0 and `size`.
  [[nodiscard]] TOKENYARD_INLINE int run_length(int run) const {
    if (run > 0 && layout == Layout::kUngated) return 0;
    return lesser(greater(outputs_left(run * size), 0), size);
  }

 private:
  [[nodiscard]] TOKENYARD_INLINE bool is_second_half(int place) const {
    return layout == Layout::kHalves && place >= size;
  }
};

}  // namespace tokenyard::detail
