// Launch shapes and thresholds of the row kernels, measured on an H100. None changes a result.
#pragma once

#include <cstdint>

#include "cuda/common/tuning.h"

namespace tokenyard::detail::cuda {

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
constexpr int64_t kFp8LeadBytes = 3 << 19;
/// ...and holds at most this much of them there.
constexpr int64_t kFp8HeldBytes = 16 << 20;
/// More than it uses: this keeps it to seven resident blocks, whose writes lie closer together.
constexpr int kFp8SharedBytes = 16000;

/// Plans with fewer choices than this are walked slot by slot, however many have no row.
constexpr int kSparseFromChoices = 8;
using ReduceSparse = ReduceShape<4, 1, 8>;

// scatter_combine in one launch -------------------------------------------------------------------

/// A warp per token. Every block reads all ids, so fewer, larger blocks read less.
constexpr int kScanTokens = 16;
/// A thread loads two rows at a time: the kernel is bound by instructions, not by memory.
using ScanShape = ReduceShape<2, 1, 1>;
/// The most rows, and the most choices of a sparse plan. A bit per row and token takes 16 KiB.
constexpr int kSetSize = 8192;
/// Ids read by all blocks together, above which sorting first is faster.
constexpr int64_t kScanMaxReads = 8 << 20;
/// The most that one block may have to read, which takes it about 100 us...
constexpr int64_t kScanMaxBlockBytes = 2 << 20;
/// ...unless there are so few rows that no scratch is asked for.
constexpr int kScanAlwaysRows = 512;
/// Rows that a block prefetches at most, per token.
constexpr int kScanPrefetchRows = 8;

}  // namespace tokenyard::detail::cuda
