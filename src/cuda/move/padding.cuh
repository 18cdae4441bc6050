// Extra blocks at the front of a row kernel's grid write a buffer's padding rows.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/device_info.h"
#include "cuda/common/columns.cuh"
#include "cuda/move/tuning.h"

namespace tokenyard::detail::cuda {

constexpr int kRowWarps = kRowThreads / kWarp;

/// This gives a lane for each row, and more warps than that while they would otherwise be idle.
inline uint32_t count_padding_blocks(int64_t num_rows) {
  return static_cast<uint32_t>(
      std::max(ceil_div(num_rows, kRowThreads),
               lesser<int64_t>(ceil_div(num_rows, kRowWarps), device_info().blocks_to_fill())));
}

/// Each lane looks at one row, then the warp zeroes those that are padding, and calls also(row). A
/// warp's rows lie far apart, which shares each run of padding among many warps.
template <class T, bool kAligned, class Rows, class Also>
__device__ void zero_padding(const Matrix& out, const Rows& rows, uint32_t num_blocks, Also also) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int64_t step = int64_t{num_blocks} * kRowWarps;
  const int64_t first = int64_t{blockIdx.x} * kRowWarps + threadIdx.x / kWarp;
  const int64_t mine = first + lane * step;
  await_inputs();
  uint32_t padded = ballot(mine < out.rows && rows.is_padding(static_cast<int32_t>(mine)));
  for (; padded != 0; padded &= padded - 1) {
    const int64_t row = first + (__ffs(static_cast<int>(padded)) - 1) * step;
    for (auto columns = Columns<T, kAligned>::of(out, row, 0, lane, kWarp); columns.any();
         columns = columns.later(1)) {
      columns.store(row_of<T>(out, row), uint4{});
    }
    also(row);
  }
}

}  // namespace tokenyard::detail::cuda
