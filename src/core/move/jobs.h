// These jobs describe spread and reduce. An absent matrix has null data.
#pragma once

#include "core/plan/jobs.h"

namespace tokenyard::detail {

/// For each slot (t, j) with a row r: out[r] = weights[t, j] * x[t] and
/// dots[t, j] = dot(x[t], dot_with[r]). Padding rows and the other dots become zero.
///
/// With `token_idx` it gathers instead: every row r is a token with one choice, itself, and reads
/// x[token_idx[r]]. `row_map` then holds only the sizes.
struct SpreadJob {
  ConstMatrix x;
  RowMap row_map;
  ConstMatrix token_idx = {};
  ConstMatrix weights = {};
  ConstMatrix dot_with = {};
  Matrix out;
  Matrix dots = {};

  [[nodiscard]] TOKENYARD_INLINE bool gathers() const { return token_idx.data != nullptr; }

  /// This is the row of x that `token` reads, or -1.
  [[nodiscard]] TOKENYARD_INLINE int32_t source(int32_t token) const {
    if (!gathers()) return token;
    return checked_index(integer_at(token_idx, token, 0), static_cast<int32_t>(x.rows));
  }

  /// This needs source(token) >= 0.
  [[nodiscard]] TOKENYARD_INLINE int32_t row(int32_t token, int32_t choice) const {
    return gathers() ? token : row_map.row(token, choice);
  }

  [[nodiscard]] TOKENYARD_INLINE bool is_padding(int32_t row) const {
    return gathers() ? source(row) < 0 : row_map.is_padding(row);
  }
};

/// out[t] is the weighted sum of token t's rows, plus add[t]. The weights go by slot when a plan
/// names the rows, and by row when token ids do.
struct ReduceJob {
  ConstMatrix rows;
  ConstMatrix weights = {};
  ConstMatrix add = {};
  Matrix out;
};

struct SpreadFp8Job {
  ConstMatrix x;
  RowMap row_map;
  Matrix codes;
  Matrix scales;  // These are [blocks, R].
  int32_t block;
  bool power_of_two;

  /// `amax` is the bits of a block's largest magnitude. As integers, these put NaN above infinity.
  [[nodiscard]] TOKENYARD_INLINE float scale(uint32_t amax) const {
    constexpr uint32_t kExponent = 0x7f800000;
    constexpr float kLeastAmax = 1e-4F;
    constexpr float kLargestCode = 448;
    if (amax >= kExponent) return float_from_bits(amax);
    const float value = greater(float_from_bits(amax), kLeastAmax) / kLargestCode;
    return power_of_two ? float_from_bits((bits_of_float(value) + 0x7fffff) & kExponent) : value;
  }
};

}  // namespace tokenyard::detail
