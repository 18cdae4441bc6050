// Constants that all kernels share. Each folder has its own.
#pragma once

#include <cstdint>

namespace tokenyard::detail::cuda {

constexpr int kWarp = 32;

/// The most blocks of `threads` that a multiprocessor holds, for a kernel's launch bounds.
constexpr int most_resident(int threads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800 && (__CUDA_ARCH__ < 900 || __CUDA_ARCH__ >= 1100)
  return 1536 / threads;
#else
  return 2048 / threads;
#endif
}

/// For kernels in which a thread handles one index.
constexpr int kIndexThreads = 256;

}  // namespace tokenyard::detail::cuda
