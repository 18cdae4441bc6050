// The Hopper kernel's shared memory: a ring of stages that one warpgroup fills and two empty.
//
// Everything there is made of panels: 64 rows of 64 values, in the copy engine's 128-byte swizzle.
// A stage has two panels of A, one for each multiplying warpgroup, and four of B, which they share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/common/tuning.h"
#include "cuda/gemm/tile_order.h"
#include "cuda/ptx/hopper.cuh"

namespace tokenyard::detail::cuda::sm90 {

constexpr int kGroupThreads = 128;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kLoadingWarps = 4;
constexpr int kMultiplyingWarps = 8;

constexpr int kPanel = 64;
constexpr int kRowBytes = 128;
constexpr int kPanelBytes = kPanel * kRowBytes;
/// The widest tile whose sums fit in registers reads the least for each product.
constexpr int kTileSums = 4 * kPanel;
constexpr int kBytesOfA = 2 * kPanelBytes;
constexpr int kBytesOfB = 4 * kPanelBytes;
constexpr int kStageBytes = kBytesOfA + kBytesOfB;
/// Blocks go in clusters of two, which read a third less from L2.
constexpr int kCluster = 2;
/// As many as fit.
constexpr int kStages = 4;
/// With packed weights, the last stage's room holds codes instead.
constexpr int kPackedStages = 3;
constexpr int kMostCodeSlots = 6;
static_assert(kTileRows == 2 * kPanel && kDotColumns == kPanel);

/// The copy engine's views of a job's matrices. A part is an expert, or a half of the
/// pre-activation.
struct Maps {
  CUtensorMap rows;
  CUtensorMap b;  // the weights or their codes, or `right`
  CUtensorMap low_rows;
  CUtensorMap low_b;
  CUtensorMap out;
  CUtensorMap pre;
  CUtensorMap grad_pre;
};

struct alignas(16) Ticket {
  GemmTile tile;  // expert -1 says that there are no more
  int32_t steps;
};

struct Shared {
  char stages[kStages][kStageBytes];
  /// Two for each multiplying warpgroup, through which its results leave.
  char outboxes[2][2][kPanelBytes];
  /// A tile's first stage comes with its ticket.
  Ticket tickets[kStages];
  uint64_t full[kStages];
  /// Either block of a cluster may fill a stage next, so both blocks' warps arrive here.
  uint64_t empty[kStages];
  /// Only this block's do. `empty` implies it, but racecheck cannot follow a barrier that another
  /// block arrives at, and would take every reuse of a stage for a race.
  uint64_t empty_here[kStages];
  /// The pairs of tiles that the cluster has claimed. The warp that claims them is never more than
  /// a ring of stages ahead of any that reads them.
  uint64_t has_claim[2 * kStages];
  uint32_t claims[2 * kStages];
  /// For each slot of each panel's codes, that it is full and that it is empty.
  uint64_t code_barriers[kLoadingWarps * kMostCodeSlots][2];
};

/// It starts on a multiple of 1,024 bytes, as the swizzle needs, because the kernel has no other.
__device__ __forceinline__ Shared& shared() { return *shared_memory<Shared>(); }

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % kWarp); }

/// Lane 0's value. The compiler then knows that all lanes agree, and keeps it in a uniform
/// register.
template <class Value>
__device__ __forceinline__ Value uniform(Value value) {
  return shuffle(value, 0);
}

/// The offset of a 16-byte vector in a panel.
__device__ __forceinline__ uint32_t swizzled(int row, int vector) {
  return row * kRowBytes + ((vector ^ (row % 8)) << 4);
}

/// A stage, for one of its uses.
template <bool kIsPacked>
struct Turn {
  static constexpr int kRing = kIsPacked ? kPackedStages : kStages;
  static_assert(kRing == 3 || kRing == 4);

  /// With a ring of three, the slot is its low two bits, and 3 is left out.
  uint32_t count = 0;
  /// That of `Shared`. The compiler would otherwise read a special register for it at every use.
  SharedAddress base = uniform(shared_address(&shared()));

  [[nodiscard]] __device__ uint32_t slot() const { return count % 4; }
  [[nodiscard]] __device__ uint32_t parity() const { return count / 4 % 2; }
  [[nodiscard]] __device__ SharedAddress a() const { return base + slot() * kStageBytes; }
  [[nodiscard]] __device__ SharedAddress b() const { return a() + kBytesOfA; }
  [[nodiscard]] __device__ Barrier full() const { return barrier(offsetof(Shared, full)); }
  [[nodiscard]] __device__ Barrier empty() const { return barrier(offsetof(Shared, empty)); }
  [[nodiscard]] __device__ Barrier empty_here() const {
    return barrier(offsetof(Shared, empty_here));
  }
  [[nodiscard]] __device__ Barrier barrier(uint32_t first) const {
    return {base + first + slot() * 8};
  }
  [[nodiscard]] __device__ Turn previous() const {
    return {count - (kRing == 3 && slot() == 0 ? 2 : 1), base};
  }
  __device__ __forceinline__ void advance() { count += kRing == 3 && slot() == 2 ? 2 : 1; }

  __device__ __forceinline__ void await_full() const { full().wait(parity()); }
  __device__ __forceinline__ void await_empty() const {
    empty_here().wait(parity() ^ 1);
    empty().wait(parity() ^ 1);
  }

  /// The whole warp must call it. Only lane 0 reads, as that lane's release must follow the read.
  [[nodiscard]] __device__ __forceinline__ Ticket ticket() const {
    const SharedAddress at = base + offsetof(Shared, tickets) + slot() * sizeof(Ticket);
    const auto word = [&](int i) { return uniform(load_shared_if(lane() == 0, at + 4 * i)); };
    return {{word(0), word(1), word(2), word(3), word(4)}, word(5)};
  }

  /// A warp is done with it. If all its lanes have read the stage, each says so for itself.
  template <bool kLanesRead = false>
  __device__ __forceinline__ void release() const {
    if (kLanesRead || lane() == 0) empty_here().arrive(kLanesRead ? 1 : kWarp);
    if (lane() < kCluster) empty().arrive_in(lane());
  }
};

struct Launch {
  GemmJob job;
  TileOrder order;
};

/// The weight's outputs behind a tile's sums. With halves, those are 128 gates and then their ups,
/// so that one thread gets both of a pair.
struct TileOutputs {
  int32_t first;
  int32_t second_half = kTileSums / 2;

  __device__ TileOutputs(const GemmJob& job, const GemmTile& tile)
      : first(tile.col * job.accumulators_per_column()) {
    if (job.accumulators_per_column() == 2 &&
        job.activation.layout == Activation::Layout::kHalves) {
      first = tile.col;
      second_half = job.width();
    }
  }

  [[nodiscard]] __device__ int32_t at(int sum) const {
    return first + sum / (kTileSums / 2) * second_half + sum % (kTileSums / 2);
  }
};

/// The pre-activation's columns behind a panel of the activation, as two boxes in its map.
__device__ __forceinline__ Corner pre_corner(const GemmJob& job, int32_t col, int32_t row,
                                             int box) {
  return job.activation.layout == Activation::Layout::kInterleaved
             ? Corner{2 * col + box * kPanel, row, 0}
             : Corner{col, row, box};
}

}  // namespace tokenyard::detail::cuda::sm90
