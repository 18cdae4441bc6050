// These jobs describe the drop-ins' index work. An absent matrix has null data.
#pragma once

#include "core/plan/jobs.h"

namespace tokenyard::detail {

struct DestinationsJob {
  ConstMatrix mask;  // It is optional.
  ConstMatrix dest_idx;
  int32_t num_rows;
  int32_t* rows;
  int32_t* sources;

  [[nodiscard]] TOKENYARD_INLINE int32_t row(int64_t token, int64_t choice) const {
    const int32_t wanted = checked_index(integer_at(dest_idx, choice, token), num_rows);
    return mask.data == nullptr || integer_at(mask, choice, token) != 0 ? wanted : -1;
  }
};

/// This makes a plan with k = 1 that cuts `num_rows` tokens into chunks of `sizes`, and lays these
/// out in `order`. Both are columns. Sizes and places out of range count as empty chunks.
struct ChunksJob {
  ConstMatrix sizes;
  ConstMatrix order;
  int32_t num_rows;
  int32_t* rows;
  int32_t* sources;

  [[nodiscard]] TOKENYARD_INLINE int32_t chunk_at(int64_t place) const {
    return checked_index(integer_at(order, place, 0), static_cast<int32_t>(sizes.rows));
  }

  [[nodiscard]] TOKENYARD_INLINE int64_t size(int64_t chunk) const {
    const int64_t value = chunk < 0 ? 0 : integer_at(sizes, chunk, 0);
    return value < 0 || value > num_rows ? 0 : value;
  }

  TOKENYARD_INLINE void assign_row(int64_t token, int64_t row) const {
    if (token >= num_rows || row >= num_rows) return;
    rows[token] = static_cast<int32_t>(row);
    sources[row] = static_cast<int32_t>(token);
  }
};

/// This moves values between scores [T, E] and slots [T, k], either way.
struct ScoresJob {
  ConstMatrix in;
  Matrix out;
  RowMap row_map;  // Its num_rows is E * capacity.
  int32_t capacity;

  [[nodiscard]] TOKENYARD_INLINE int32_t expert(int32_t token, int32_t choice) const {
    const int32_t row = row_map.row(token, choice);
    return row < 0 ? -1 : row / capacity;
  }
};

}  // namespace tokenyard::detail
