// Launch shapes and thresholds of the sort and the running sums, measured on an H100. None changes
// a result.
#pragma once

#include <cstdint>

#include "cuda/common/tuning.h"

namespace tokenyard::detail::cuda {

constexpr int kTileThreads = 256;
/// With room for fewer, blocks that launch early crowd unevenly. More would spill registers.
constexpr int kTileBlocksPerSm = 5;
/// Ids per thread. Each costs a round of warp votes, and fewer would mean more tiles to sum.
constexpr int kTileRounds = 4;
constexpr int kTileSize = kTileThreads * kTileRounds;
/// The busiest multiprocessor sets the time. So tiles are shorter where it then gets no more of
/// them, and at most this many.
constexpr int kShortTileSize = kTileSize - kTileThreads;
constexpr int kShortTileK = 2;
/// Keys of up to this many bits are counted in one pass; the counts then take about as much
/// scratch as the ids.
constexpr int kDigitBits = 10;
/// The largest table of counts that every block adds up for itself, which saves a launch.
constexpr int kMaxCountsPerBlock = 10240;
/// Rows that a block marks as padding, when there are enough blocks...
constexpr int kBlankPerBlock = 4096;
/// ...and the most that one block marks alone rather than pay for a second launch.
constexpr int kOneTileMaxRows = 32768;

// cumsum ------------------------------------------------------------------------------------------

constexpr int kCumsumThreads = 256;
/// Consecutive rows that a thread holds in registers.
constexpr int kCumsumRun = 8;
/// A matrix that this many columns per block can finish in two steps is cut that narrow.
constexpr int kCumsumNarrowLanes = 8;
/// Every block adds up the chunks above it, so their number must stay small.
constexpr int kCumsumMaxChunks = 128;

}  // namespace tokenyard::detail::cuda
