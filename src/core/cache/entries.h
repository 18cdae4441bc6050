// This is the one rule by which every kernel finds an expert's weight.
#pragma once

#include "core/common.h"

namespace tokenyard::detail {

/// A weight is a stack of entries. Without a table, each expert's entry has its own number.
struct Entries {
  const int32_t* table = nullptr;
  int32_t size = 0;

  /// An expert that a cache lacks has no rows, but a kernel may still look ahead at it.
  [[nodiscard]] TOKENYARD_INLINE int32_t of(int64_t expert) const {
    return table != nullptr ? greater(table[expert], 0) : static_cast<int32_t>(expert);
  }
  [[nodiscard]] int32_t count(int32_t num_experts) const {
    return table != nullptr ? size : num_experts;
  }
};

}  // namespace tokenyard::detail
