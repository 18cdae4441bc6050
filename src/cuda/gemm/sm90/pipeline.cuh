// Both Hopper kernels pass their operands through a ring of stages in shared memory. Producer
// warps fill each stage, and two consumer warpgroups multiply it and release it.
#pragma once

#include <cstddef>

#include "cuda/common/words.cuh"
#include "cuda/gemm/tile_order.h"
#include "cuda/ptx/wgmma.cuh"

namespace tokenyard::detail::cuda::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kProducerWarps = 4;
constexpr int kConsumerWarps = 8;

/// A row of TMA's 128-byte swizzle holds 64 values, and a box usually has 64 such rows.
constexpr int kBox = 64;
constexpr int kRowBytes = 128;
constexpr int kBoxBytes = kBox * kRowBytes;

/// This gives lane 0's value. The compiler then knows that all lanes agree, and keeps the value in
/// a uniform register.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return shuffle(value, 0);
}

/// This is the offset of a 16-byte vector in a box.
__device__ __forceinline__ uint32_t swizzled(int row, int vector) {
  return row * kRowBytes + ((vector ^ (row & 7)) << 4);
}

template <class Value>
__device__ __forceinline__ Value& shared_at(SharedAddress address) {
  return *static_cast<Value*>(__cvta_shared_to_generic(address));
}

/// This calls visit(index) with an index below kEnd as a constant, as registers need one.
template <int kEnd, int kFirst = 0, class Visit>
__device__ __forceinline__ void visit_index(int index, Visit visit) {
  if constexpr (kEnd - kFirst > 1) {
    constexpr int kMiddle = (kFirst + kEnd) / 2;
    index < kMiddle ? visit_index<kMiddle, kFirst>(index, visit)
                    : visit_index<kEnd, kMiddle>(index, visit);
  } else {
    visit(std::integral_constant<int, kFirst>{});
  }
}

/// An FP8 product adds a stage's partial sums to the accumulators, each times factor(its index).
template <int kCount, class Factor>
__device__ __forceinline__ void promote(float* accumulators, const float (&partial)[64],
                                        Factor factor) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    accumulators[i] = opaque(fmaf(partial[i], factor(i), accumulators[i]));
}

/// The producer sends this with a tile's first stage.
struct alignas(16) TileDescriptor {
  GemmTile tile;  // An expert of -1 says that there are no more tiles.
  int32_t steps;
};

template <int kStages>
struct RingStorage {
  TileDescriptor descriptors[kStages];
  uint64_t full[kStages];
  uint64_t empty[kStages];
  /// Either block of a cluster may fill a stage, so both blocks' consumers arrive here. That
  /// implies `empty`, but racecheck cannot follow a barrier at which another block arrives.
  uint64_t cluster_empty[kStages];
  /// Where the second consumer stays a stage behind, the first arrives here when it is done.
  uint64_t first_is_done[kStages];
};

/// This is one use of a stage. `Shared` is a kernel's shared memory, which starts with its stages,
/// has a `ring`, and names kStages, kStageBytes and kCluster.
template <class Shared>
struct PipelineState {
  static constexpr int kStages = Shared::kStages;
  static_assert(kStages == 3 || kStages == 4);

  /// The low two bits are the stage. A ring of three skips the value 3.
  uint32_t count = 0;
  /// The compiler would otherwise read a special register for this address at every use.
  SharedAddress base = uniform(shared_address(shared_memory<Shared>()));

  /// All threads call this before they synchronise. A stage is full after so many arrivals.
  __device__ static void init(int arrivals) {
    const PipelineState own{threadIdx.x};
    if (threadIdx.x >= kStages) return;
    own.full().init(arrivals);
    own.empty().init(kConsumerWarps * kWarp);
    own.cluster_empty().init(kConsumerWarps * Shared::kCluster);
    own.first_is_done().init(kConsumerWarps / 2);
  }

  [[nodiscard]] __device__ uint32_t stage() const { return count % 4; }
  [[nodiscard]] __device__ uint32_t parity() const { return count / 4 % 2; }
  [[nodiscard]] __device__ SharedAddress data() const {
    return base + stage() * Shared::kStageBytes;
  }
  [[nodiscard]] __device__ Barrier full() const { return barrier(offsetof(Ring, full)); }

  [[nodiscard]] __device__ Barrier first_is_done() const {
    return barrier(offsetof(Ring, first_is_done));
  }

  [[nodiscard]] __device__ PipelineState previous() const {
    return {count - (kStages == 3 && stage() == 0 ? 2 : 1), base};
  }
  __device__ __forceinline__ void advance() { count += kStages == 3 && stage() == 2 ? 2 : 1; }

  /// A loop's last step looks ahead to its own stage, as a branch would cost the uniform registers.
  [[nodiscard]] __device__ __forceinline__ PipelineState next_if(bool has_next) const {
    PipelineState next = *this;
    next.advance();
    return {has_next ? next.count : count, base};
  }

  __device__ __forceinline__ void await_full() const { full().wait(parity()); }
  __device__ __forceinline__ void await_empty() const {
    empty().wait(parity() ^ 1);
    if (Shared::kCluster > 1) cluster_empty().wait(parity() ^ 1);
  }

  /// The producer's first thread writes it, once the stage is empty.
  __device__ __forceinline__ void describe(const TileDescriptor& tile) const {
    if (threadIdx.x == 0) shared_memory<Shared>()->ring.descriptors[stage()] = tile;
  }

  /// The whole warp must call this. Only lane 0 reads, as that lane's release must follow the read.
  [[nodiscard]] __device__ __forceinline__ TileDescriptor descriptor() const {
    const SharedAddress at = base + offsetof(Shared, ring) + stage() * sizeof(TileDescriptor);
    const auto word = [&](int i) { return uniform(load_shared_if(lane() == 0, at + 4 * i)); };
    return {{word(0), word(1), word(2), word(3), word(4)}, word(5)};
  }

  /// A consumer warp is done with the stage. If its lanes have read it, each arrives for itself.
  template <bool kLanesRead = false>
  __device__ __forceinline__ void release() const {
    if (kLanesRead || lane() == 0) empty().arrive(kLanesRead ? 1 : kWarp);
    if (Shared::kCluster > 1 && lane() < Shared::kCluster) cluster_empty().arrive_in(lane());
  }

  /// A consumer warp calls this after each release, if the second warpgroup may wait for the first.
  __device__ __forceinline__ void let_second_follow(int warp) const {
    if (warp < kConsumerWarps / 2 && lane() == 0) first_is_done().arrive();
  }

  /// A consumer warp that has no part in a tile lets its stages pass.
  __device__ __forceinline__ void skip(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, advance()) {
      await_full();
      __syncwarp();
      release();
    }
  }

 private:
  using Ring = RingStorage<kStages>;

  [[nodiscard]] __device__ Barrier empty() const { return barrier(offsetof(Ring, empty)); }
  [[nodiscard]] __device__ Barrier cluster_empty() const {
    return barrier(offsetof(Ring, cluster_empty));
  }
  [[nodiscard]] __device__ Barrier barrier(uint32_t first) const {
    return {base + uint32_t{offsetof(Shared, ring)} + first + stage() * 8};
  }
};

}  // namespace tokenyard::detail::cuda::sm90
