#pragma once

#include "core/common.h"

namespace tokenyard::detail {

/// The ids may be int32 or int64.
TOKENYARD_INLINE void set_id(const Matrix& ids, int64_t token, int32_t choice, int32_t id) {
  if (ids.dtype == DType::kInt64) {
    row_of<int64_t>(ids, token)[choice] = id;
  } else {
    row_of<int32_t>(ids, token)[choice] = id;
  }
}

}  // namespace tokenyard::detail
