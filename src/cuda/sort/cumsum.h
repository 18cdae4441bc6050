#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/plan/jobs.h"
#include "cuda/sort/tuning.h"

namespace tokenyard::detail::cuda {

/// This makes running sums down the columns of a non-empty matrix of up to `rows` rows.
class ColumnSums {
 public:
  /// A block takes 2^lane_bits columns of a chunk of `chunk_rows` rows.
  struct Grid {
    int lane_bits;
    uint32_t strips;
    uint32_t chunks;
    int64_t chunk_rows;
    uint32_t* totals;  // These are [chunks - 1, cols].
  };

  ColumnSums(Arena& arena, int64_t rows, int64_t cols);
  void run(const Cuda& device, const CumsumJob& job) const;

 private:
  uint32_t* totals_;
};

}  // namespace tokenyard::detail::cuda
