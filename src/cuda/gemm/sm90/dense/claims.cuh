// This decides which cluster takes which tiles. That changes no result.
//
// Clusters claim pairs of tiles from one counter, each as it nears the end of its last pair. Tiles
// that share an operand then start together, and read it while it is still in L2. With a fixed
// share each, clusters drift apart and read it from DRAM again.
#pragma once

#include "cuda/gemm/sm90/dense/layout.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

/// The producer warps of both blocks use this.
class Claims {
 public:
  static constexpr int kEntries = 2 * Shared::kStages;

  __device__ Claims(uint32_t* counter, uint32_t num_pairs) : counter_(counter), count_(num_pairs) {}

  __device__ static Barrier barrier(uint32_t entry) {
    return {shared_address(shared().has_claim + entry)};
  }

  __device__ static uint32_t first() { return blockIdx.x / kCluster; }

  /// Call this once for each pair, some steps before next(), which hides the wait. The last claim
  /// of all wraps the counter round to 0.
  __device__ __forceinline__ void claim() {
    if (is_claimer()) claimed_ = atomicInc(counter_, count_ - 1);
  }

  __device__ __forceinline__ uint32_t next() {
    const uint32_t entry = taken_ % kEntries;
    if (threadIdx.x == 0) barrier(entry).arrive_expecting(sizeof(uint32_t));
    for (int block = 0; is_claimer() && block < kCluster; ++block)
      barrier(entry).deliver(shared_address(shared().claims + entry), claimed_, block);
    barrier(entry).wait(taken_++ / kEntries % 2);
    return uniform(shared().claims[entry]) + gridDim.x / kCluster;
  }

 private:
  __device__ static bool is_claimer() { return threadIdx.x == 0 && blockIdx.x % kCluster == 0; }

  uint32_t* counter_;
  uint32_t count_;
  uint32_t claimed_ = 0;
  uint32_t taken_ = 0;
};

}  // namespace tokenyard::detail::cuda::sm90::dense
