// These shapes and thresholds of the row kernels were measured on an H100. None changes a result.
#pragma once

#include <cstdint>

#include "cuda/common/tuning.h"

namespace tokenyard::detail::cuda {

/// Many small, short-lived blocks keep memory busier than few large or persistent ones.
constexpr int kRowThreads = 128;
/// A nearly idle subgroup waits for memory as long as a busy one, so rows are cut to leave few
/// threads over. With dots, narrower subgroups also mean more rounds. Eight lanes cover a cache
/// line.
constexpr int kIdlePercent = 25;
constexpr int kIdlePercentWithDots = 50;
constexpr int kLeastLanes = 8;

/// This says what a reduce thread loads before it sums, and the resident blocks that bound its
/// registers.
template <int Rows, int Vectors, int BlocksPerSm>
struct ReduceShape {
  static constexpr int kRows = Rows;
  static constexpr int kVectors = Vectors;
  static constexpr int kBlocksPerSm = BlocksPerSm;
};
/// About four loads are in flight, in as few batches as k allows. Eight would cost too many
/// resident threads.
using ReduceFive = ReduceShape<5, 1, 9>;
using ReduceFour = ReduceShape<4, 1, 10>;
using ReduceTwo = ReduceShape<2, 1, 14>;
using ReduceOne = ReduceShape<1, 4, 7>;
using ReduceSorted = ReduceShape<4, 1, 9>;
using ReduceUnaligned = ReduceShape<4, 1, 8>;
/// A grid of at most this many blocks waits on latency alone, so it does load eight.
using ReduceSmall = ReduceShape<8, 1, 1>;
constexpr int kReduceSmallGrid = 512;
/// The first wave of blocks fetches so many rows while the previous kernel drains.
constexpr int kReducePrefetchRows = 4;

/// A spread thread writes this many vectors of this many rows. Less is limited by the rate at which
/// blocks start, and more scatters the writes over too many DRAM pages.
constexpr int kSpreadVectors = 2;
constexpr int kSpreadChoices = 2;
constexpr int kSpreadBlocksPerSm = 8;
/// A gather keeps this much of x in L2.
constexpr int64_t kGatherSliceBytes = 8 << 20;
/// Spread fetches x into L2 this far ahead, so that its writes never wait for a DRAM read.
constexpr int64_t kSpreadLeadBytes = 3 << 20;

/// dispatch_fp8 needs L2 for its scales, so it looks less far ahead than spread.
constexpr int64_t kFp8LeadBytes = 3 << 19;
/// It holds at most this much of them there.
constexpr int64_t kFp8HeldBytes = 16 << 20;
/// This is more than it uses: this keeps it to seven resident blocks, whose writes lie closer
/// together.
constexpr int kFp8SharedBytes = 16000;

/// Plans with fewer choices than this are walked slot by slot, however many have no row.
constexpr int kSparseFromChoices = 8;
using ReduceSparse = ReduceShape<4, 1, 8>;

// The next constants belong to the scatter_combine that takes one launch.

/// Each token has a warp. Every block reads all ids, so fewer, larger blocks read less.
constexpr int kScanTokens = 16;
/// A thread loads two rows at a time: the kernel is bound by instructions, not by memory.
using ScanShape = ReduceShape<2, 1, 1>;
/// This is the most rows, and the most choices of a sparse plan. A bit per row and token takes 16
/// KiB.
constexpr int kSetSize = 8192;
/// If all blocks together would read more ids than this, sorting first is faster.
constexpr int64_t kScanMaxReads = 8 << 20;
/// One block may have to read this much at most, which takes it about 100 us.
constexpr int64_t kScanMaxBlockBytes = 2 << 20;
/// Up to this many rows, that limit does not hold, so that no scratch is asked for.
constexpr int kScanAlwaysRows = 512;
/// A block prefetches at most so many rows for each token.
constexpr int kScanPrefetchRows = 8;

}  // namespace tokenyard::detail::cuda
