#pragma once

#include "core/common.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail::cpu {

/// A kernel that passes over this much writes past the cache, where its results would not last.
inline bool outgrows_cache(const ConstMatrix& matrix) {
  return matrix.rows * matrix.cols * size_of(matrix.dtype) >= 32 << 20;
}

/// If a large, dense output is fresh memory, maps it now, in huge pages and on all threads.
/// Faulting in 4 KiB at a time takes several times as long as writing it. This changes no content.
void map_pages(const Cpu& device, const Matrix& out);

}  // namespace tokenyard::detail::cpu
