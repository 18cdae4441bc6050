// Launch shapes and thresholds, measured on an H100. None of them changes a plan or a sum of rows.
#pragma once

#include <cstdint>

namespace tokenyard::detail::cuda {

constexpr int kWarp = 32;

constexpr int kMultiprocessors = 132;
constexpr int kBlocksToFillGpu = 2 * kMultiprocessors;

/// The most blocks of `threads` that a multiprocessor holds, for a kernel's launch bounds.
constexpr int most_resident(int threads) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800 && (__CUDA_ARCH__ < 900 || __CUDA_ARCH__ >= 1100)
  return 1536 / threads;
#else
  return 2048 / threads;
#endif
}

/// Kernels with this much shared memory all split L1 the same way. A busy multiprocessor cannot
/// change its split, so a kernel that launched early would crowd onto the few idle ones.
constexpr unsigned kCarveoutFromBytes = 4096;
constexpr int kCarveoutPercent = 50;

// spread and reduce -------------------------------------------------------------------------------

/// Many small, short-lived blocks keep memory busier than few large or persistent ones.
constexpr int kRowThreads = 128;
/// A nearly idle team waits for memory as long as a busy one, so rows are cut to leave few threads
/// over. With dots, narrower teams also mean more rounds. Eight lanes cover a cache line.
constexpr int kIdlePercent = 25;
constexpr int kIdlePercentWithDots = 50;
constexpr int kLeastLanes = 8;

/// What a reduce thread loads before it sums, and the resident blocks that bound its registers.
template <int Rows, int Vectors, int BlocksPerSm>
struct ReduceShape {
  static constexpr int kRows = Rows;
  static constexpr int kVectors = Vectors;
  static constexpr int kBlocksPerSm = BlocksPerSm;
};
/// About four loads in flight, in as few batches as k allows. Eight would cost too many resident
/// threads...
using ReduceFive = ReduceShape<5, 1, 9>;
using ReduceFour = ReduceShape<4, 1, 10>;
using ReduceTwo = ReduceShape<2, 1, 14>;
using ReduceOne = ReduceShape<1, 4, 7>;
using ReduceSorted = ReduceShape<4, 1, 9>;
using ReduceUnaligned = ReduceShape<4, 1, 8>;
/// ...except in a grid of at most this many blocks, which waits on latency alone.
using ReduceSmall = ReduceShape<8, 1, 1>;
constexpr int kReduceSmallGrid = 512;
/// Rows that the first wave of blocks fetches while the previous kernel drains.
constexpr int kReducePrefetchRows = 4;

/// A spread thread writes this many vectors of this many rows. Less is limited by the rate at which
/// blocks start, and more scatters the writes over too many DRAM pages.
constexpr int kSpreadVectors = 2;
constexpr int kSpreadChoices = 2;
constexpr int kSpreadBlocksPerSm = 8;
/// The part of x that a gather keeps in L2.
constexpr int64_t kGatherSliceBytes = 8 << 20;
/// How far ahead spread fetches x into L2, so that its writes never wait for a DRAM read.
constexpr int64_t kSpreadLeadBytes = 3 << 20;

/// dispatch_fp8 needs L2 for its scales, so it looks less far ahead than spread...
constexpr int64_t kQuantizeLeadBytes = 3 << 19;
/// ...and holds at most this much of them there.
constexpr int64_t kQuantizeHeldBytes = 16 << 20;
/// More than it uses: this keeps it to seven resident blocks, whose writes lie closer together.
constexpr int kQuantizeSharedBytes = 16000;

/// Plans with fewer choices than this are walked slot by slot, however many have no row.
constexpr int kSparseFromChoices = 8;
using ReduceSparse = ReduceShape<4, 1, 8>;

/// Vectors that a thread of the forward activation takes, at most.
constexpr int kActivateStrips = 4;

// scatter_combine in one launch -------------------------------------------------------------------

/// A warp per token. Every block reads all ids, so fewer, larger blocks read less.
constexpr int kScanTokens = 16;
/// A thread loads two rows at a time: the kernel is bound by instructions, not by memory.
using ScanShape = ReduceShape<2, 1, 1>;
/// The most rows, and the most choices of a sparse plan. A bit per row and token takes 16 KiB.
constexpr int kSetSize = 8192;
/// Ids read by all blocks together, above which sorting first is faster.
constexpr int64_t kScanMaxReads = 8 << 20;
/// Rows that a block prefetches at most, per token.
constexpr int kScanPrefetchRows = 8;

// plan and sort -----------------------------------------------------------------------------------

constexpr int kTileThreads = 256;
/// With room for fewer, blocks that launch early crowd unevenly. More would spill registers.
constexpr int kTileBlocksPerSm = 5;
/// Ids per thread. Each costs a round of warp votes, and fewer would mean more tiles to sum.
constexpr int kTileRounds = 4;
constexpr int kTileSize = kTileThreads * kTileRounds;
/// The busiest multiprocessor sets the time. So tiles are shorter where it then gets no more of
/// them, and at most this many.
constexpr int kShortTileSize = kTileSize - kTileThreads;
constexpr int kShortTileDepth = 2;
/// Keys of up to this many bits are counted in one pass; the counts then take about as much
/// scratch as the ids.
constexpr int kDigitBits = 10;
/// The largest table of counts that every block adds up for itself, which saves a launch.
constexpr int kMaxCountsPerBlock = 10240;
/// Rows that a block marks as padding, when there are enough blocks...
constexpr int kBlankPerBlock = 4096;
/// ...and the most that one block marks alone rather than pay for a second launch.
constexpr int kOneTileMaxRows = 32768;

/// One block chooses each expert's highest priorities.
constexpr int kKeepThreads = 512;

// route -------------------------------------------------------------------------------------------

/// A warp per token. Small blocks spread a decoding step's few tokens over many multiprocessors.
constexpr int kRouteThreads = 128;

// decode ------------------------------------------------------------------------------------------

constexpr int kProductThreads = 128;
constexpr int kProductBlocksPerSm = 4;
/// Loads from each row of weights that a lane has in flight. Longer runs beat more resident warps.
constexpr int kProductVectors = 4;
constexpr int kGroupingThreads = 512;

// cumsum ------------------------------------------------------------------------------------------

constexpr int kCumsumThreads = 256;
/// Consecutive rows that a thread holds in registers.
constexpr int kCumsumRun = 8;
/// A matrix that this many columns per block can finish in two steps is cut that narrow.
constexpr int kCumsumNarrowLanes = 8;
/// Every block adds up the chunks above it, so their number must stay small.
constexpr int kCumsumMaxChunks = 128;

/// For kernels in which a thread handles one index.
constexpr int kIndexThreads = 256;

}  // namespace tokenyard::detail::cuda
