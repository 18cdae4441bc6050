// The kernels' tables, the build's instances and Python's table all come from this list.
//
// A format derives from its `Code`, and names its `ByteScale` and its `kInfo`. Its fit(low, high)
// gives the Scale of a block with these finite extremes, where low <= 0 <= high. With row scales,
// its fit_rows(largest) first gives those of an expert, and the extremes are divided by them.
#pragma once

#include <array>
#include <type_traits>

#include "core/formats/fp8.h"
#include "core/formats/int4.h"
#include "core/formats/int8.h"
#include "core/formats/mxfp4.h"
#include "core/formats/nvfp4.h"

namespace tokenyard::detail {

template <class... Each>
struct FormatList {
  static constexpr int kCount = sizeof...(Each);
  static constexpr std::array kInfos{Each::kInfo...};
};

/// These are in the order of WeightFormat.
using Formats = FormatList<Fp8, Mxfp4, Int4, Nvfp4, Int8>;

template <class Format>
constexpr bool kTakesByteScales = !std::is_void_v<typename Format::ByteScale>;

template <class Format>
constexpr bool kHasTwoScales = Format::kInfo.has_two_scales_per_run();

/// This is the value of a scale of one byte, in a format that takes such scales.
template <class Format>
TOKENYARD_INLINE float byte_scale(uint32_t byte) {
  return std::conditional_t<kTakesByteScales<Format>, typename Format::ByteScale, E8m0>::value(
      byte);
}

/// This calls visit(Format{}). The last format has no test, so every path sets the results.
TOKENYARD_CALLS_ANY
template <class Visit, class First, class... Rest>
TOKENYARD_INLINE void visit_format(WeightFormat format, Visit&& visit, FormatList<First, Rest...>) {
  if constexpr (sizeof...(Rest) > 0) {
    if (static_cast<int>(format) != Formats::kCount - 1 - int{sizeof...(Rest)})
      return visit_format(format, visit, FormatList<Rest...>{});
  }
  visit(First{});
}

TOKENYARD_CALLS_ANY
template <class Visit>
TOKENYARD_INLINE void visit_format(WeightFormat format, Visit&& visit) {
  visit_format(format, visit, Formats{});
}

}  // namespace tokenyard::detail
