// Checked arguments of spread and reduce. An absent matrix has null data.
#pragma once

#include <cstdint>

#include "core/plan/jobs.h"

namespace tokenyard::detail {

/// For each slot (t, j) with a row r: out[r] = weights[t, j] * x[t] and
/// dots[t, j] = dot(x[t], dot_with[r]). Padding rows and the other dots become zero.
///
/// With `token_idx` it gathers instead: every row r is a token with one choice, itself, and reads
/// x[token_idx[r]]. `routes` then holds only the sizes.
struct SpreadJob {
  ConstMatrix x;
  Routes routes;
  ConstMatrix token_idx = {};
  ConstMatrix weights = {};
  ConstMatrix dot_with = {};
  Matrix out;
  Matrix dots = {};

  [[nodiscard]] TOKENYARD_INLINE bool gathers() const { return token_idx.data != nullptr; }

  /// The row of x that `token` reads, or -1.
  [[nodiscard]] TOKENYARD_INLINE int32_t source(int32_t token) const {
    if (!gathers()) return token;
    return checked_index(integer_at(token_idx, token, 0), static_cast<int32_t>(x.rows));
  }

  /// Needs source(token) >= 0.
  [[nodiscard]] TOKENYARD_INLINE int32_t row(int32_t token, int32_t choice) const {
    return gathers() ? token : routes.row(token, choice);
  }

  [[nodiscard]] TOKENYARD_INLINE bool is_padding(int32_t row) const {
    return gathers() ? source(row) < 0 : routes.is_padding(row);
  }
};

/// out[t] = the weighted sum of token t's rows, plus add[t]. The weights go by slot when a plan
/// names the rows, and by row when token ids do.
struct ReduceJob {
  ConstMatrix rows;
  ConstMatrix weights = {};
  ConstMatrix add = {};
  Matrix out;
};

}  // namespace tokenyard::detail
