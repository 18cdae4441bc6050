// Lets the CUDA kernels' own source run on the host, with a fiber for each thread, so that the
// sanitizers see it. It says nothing about memory ordering or speed.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names
#define __grid_constant__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

struct Index {
  uint32_t x;
};

inline Index threadIdx, blockIdx, blockDim, gridDim;

void __syncthreads();
void __syncwarp();
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline int __ffs(int bits) {
  return bits == 0 ? 0 : std::countr_zero(static_cast<uint32_t>(bits)) + 1;
}
inline void atomicOr(uint32_t* word, uint32_t bits) { *word |= bits; }
inline int32_t atomicAdd(int32_t* word, int32_t value) { return (*word += value) - value; }
inline uint32_t atomicInc(uint32_t* word, uint32_t last) {
  return std::exchange(*word, *word >= last ? 0 : *word + 1);
}
inline void atomicMax(int32_t* word, int32_t value) { *word = *word < value ? value : *word; }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace emulator {

inline std::vector<std::byte> dynamic_shared;

using WarpValues = std::array<uint64_t, 32>;

/// Waits for the warp, and returns what each lane offered. Lanes that have returned offer 0.
const WarpValues& exchange(uint64_t value);

/// Notes that this thread has waited for the previous kernel. Every thread must.
void note_await();

/// A warp runs as far as it can before the next one starts, which exposes missing barriers.
/// `reversed` takes blocks, warps and lanes from the last to the first.
void run_grid(int64_t blocks, int threads, bool reversed, const std::function<void()>& kernel);

}  // namespace emulator
