#pragma once

#include <array>

#include "core/route/job.h"
#include "cpu/runtime/isa.h"

namespace tokenyard::detail::cpu {

/// This holds a value for each expert of a token, with room for whole vectors.
template <class T>
using PerExpert = std::array<T, kMaxRouteExperts + simd::kMostLanes>;

inline void read_row(const Isa& isa, const ConstMatrix& matrix, int64_t row,
                     PerExpert<float>& out) {
  isa.rows(matrix.dtype).to_floats(address_of(matrix, row), out.data(), matrix.cols);
}

/// A token's work, counted in elements as for_ranges does.
inline int64_t token_cost(const ConstMatrix& logits) { return 8 * logits.cols + 128; }

}  // namespace tokenyard::detail::cpu
