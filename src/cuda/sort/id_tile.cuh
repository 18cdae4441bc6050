// One block does this with a tile of ids in a stable counting sort.
#pragma once

#include <cstdint>

#include "core/plan/jobs.h"
#include "cuda/common/block_scan.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/sort/tuning.h"

namespace tokenyard::detail::cuda {

/// There is a bin for every digit, and one more for skipped ids.
constexpr int kMaxBins = (1 << kDigitBits) + 1;
constexpr int kTileWarps = kTileThreads / kWarp;

/// A thread's positions in its block's tile. Each warp takes a run of the tile, 32 positions a
/// round, and a short tile is shared out so that it needs fewer rounds.
struct IdTile {
  int64_t first;
  int64_t end;
  int rounds;

  __device__ IdTile(int32_t size, int32_t tile_size) : end(size) {
    const int64_t begin = int64_t{blockIdx.x} * tile_size;
    rounds = static_cast<int>(lesser<int64_t>(size - begin, tile_size) + kTileThreads - 1) /
             kTileThreads;
    first = begin + threadIdx.x / kWarp * kWarp * rounds + threadIdx.x % kWarp;
  }

  [[nodiscard]] __device__ uint32_t position(int round) const {
    return static_cast<uint32_t>(first + round * kWarp);
  }
  [[nodiscard]] __device__ bool has(int round) const {
    return round < rounds && first + round * kWarp < end;
  }

  /// Positions beyond the sequence count as skipped.
  __device__ void load_keys(const IdSequence& sequence, int32_t (&keys)[kTileRounds]) const {
    const ConstMatrix& ids = sequence.ids;
    const bool is_flat = ids.cols == 1 || (!sequence.by_choice && ids.stride == ids.cols);
    int64_t offsets[kTileRounds];
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      offsets[r] = position(r) * (ids.cols == 1 ? ids.stride : 1);
      if (is_flat || !has(r)) continue;
      const IdSequence::Place at = sequence.place(position(r));
      offsets[r] = at.token * ids.stride + at.choice;
    }
    int64_t loaded[kTileRounds];
    load_integers(ids, loaded, [&](int r) { return has(r); }, [&](int r) { return offsets[r]; });
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) keys[r] = sequence.key(loaded[r]);
  }
};

/// This ranks each position among the tile's earlier ones in the same bin. Warps count by voting,
/// each into its own counters, so there are no atomics and the order is the sequence's.
class TileRanker {
 public:
  struct Storage {
    uint16_t counts[kTileWarps][kMaxBins + 1];
  };

  __device__ TileRanker(Storage& storage, int num_bins) : storage_(storage), num_bins_(num_bins) {
    for (int bin = static_cast<int>(threadIdx.x % kWarp); bin < num_bins; bin += kWarp) {
      own_counts()[bin] = 0;
    }
    __syncwarp();
  }

  /// This also calls on_total(bin, count) once for each bin, before the last barrier.
  template <class OnTotal>
  __device__ void rank(const IdTile& tile, const int32_t (&bins)[kTileRounds],
                       int32_t (&ranks)[kTileRounds], OnTotal on_total) const {
    const uint32_t lower_lanes = (1U << threadIdx.x % kWarp) - 1;
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      ranks[r] = 0;
      if (r >= tile.rounds) continue;
      const uint32_t peers = same_bin(bins[r], tile.has(r));
      ranks[r] = own_counts()[bins[r]] + __popc(peers & lower_lanes);
      __syncwarp();
      const bool is_last_peer = (peers & ~lower_lanes) == lower_lanes + 1;
      if (is_last_peer) own_counts()[bins[r]] = static_cast<uint16_t>(ranks[r] + 1);
      __syncwarp();
    }
    __syncthreads();
    for (int bin = static_cast<int>(threadIdx.x); bin < num_bins_; bin += kTileThreads) {
      int32_t total = 0;
#pragma unroll
      for (auto& counts : storage_.counts) {
        const int32_t count = counts[bin];
        counts[bin] = static_cast<uint16_t>(total);
        total += count;
      }
      on_total(bin, total);
    }
    __syncthreads();
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) ranks[r] += own_counts()[bins[r]];
  }

 private:
  [[nodiscard]] __device__ uint16_t* own_counts() const {
    return storage_.counts[threadIdx.x / kWarp];
  }

  /// These are the present lanes that hold the same bin as this one.
  [[nodiscard]] __device__ static uint32_t same_bin(int32_t bin, bool present) {
    uint32_t peers = ballot(present);
#pragma unroll
    for (int bit = 1; bit < kMaxBins; bit *= 2) {
      const bool is_set = (bin & bit) != 0;
      peers &= ballot(is_set) ^ (is_set ? 0U : ~0U);
    }
    return peers;
  }

  Storage& storage_;
  int num_bins_;
};

/// This lays bins end to end: it calls place(bin, offset) for each, given size(bin). The whole
/// block must call this, once, and it ends with a barrier.
template <class Size, class Place>
__device__ void lay_out_bins(int num_bins, Size size, Place place) {
  using Scan = BlockScan<kTileThreads>;
  __shared__ Scan::Storage storage;
  const int per_thread = (num_bins + kTileThreads - 1) / kTileThreads;
  const int begin = static_cast<int>(threadIdx.x) * per_thread;
  const int end = lesser(begin + per_thread, num_bins);
  int32_t own = 0;
  for (int bin = begin; bin < end; ++bin) own += size(bin);
  auto offset = static_cast<int32_t>(Scan::run(storage, static_cast<uint32_t>(own), 0).before);
  for (int bin = begin; bin < end; ++bin) {
    const int32_t length = size(bin);
    place(bin, offset);
    offset += length;
  }
  __syncthreads();
}

}  // namespace tokenyard::detail::cuda
