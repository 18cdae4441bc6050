// The stream kernels for packed weights take K a stretch at a time.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/stream.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This holds some columns of a few inputs, widened, and says which blocks those columns lie in.
struct Stretch {
  alignas(kCacheLine) float values[kRegisterInputs][PackedArgs::kMostColumns];
  int count;
  int col;
  int size_k;
  int first_block;
  int blocks;
};

/// The row that is fetched lies this far ahead of the one that is multiplied.
constexpr int kRowsAhead = 8;

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
