// All kernels share these constants. Each folder has its own too.
#pragma once

#include <cstdint>

namespace tokenyard::detail::cuda {

constexpr int kWarp = 32;

/// A multiprocessor holds at most so many blocks of `threads`. Launch bounds need that.
constexpr int most_resident(int threads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800 && (__CUDA_ARCH__ < 900 || __CUDA_ARCH__ >= 1100)
  return 1536 / threads;
#else
  return 2048 / threads;
#endif
}

/// This is for kernels in which a thread handles one index.
constexpr int kIndexThreads = 256;

}  // namespace tokenyard::detail::cuda
