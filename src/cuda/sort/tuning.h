// These shapes and thresholds of the sort and the running sums were measured on an H100. None
// changes a result.
#pragma once

#include <cstdint>

#include "cuda/common/tuning.h"

namespace tokenyard::detail::cuda {

constexpr int kTileThreads = 256;
/// With room for fewer, blocks that launch early crowd unevenly. More would spill registers.
constexpr int kTileBlocksPerSm = 5;
/// A thread has so many ids. Each costs a round of warp votes, and fewer would mean more tiles.
constexpr int kTileRounds = 4;
constexpr int kTileSize = kTileThreads * kTileRounds;
/// The busiest multiprocessor sets the time. So tiles are shorter where it then gets no more of
/// them, and at most this many.
constexpr int kShortTileSize = kTileSize - kTileThreads;
constexpr int kShortTileWaves = 2;
/// Keys of up to this many bits are counted in one pass; the counts then take about as much
/// scratch as the ids.
constexpr int kDigitBits = 10;
/// This is the largest table of counts that every block adds up for itself, which saves a launch.
constexpr int kMaxCountsPerBlock = 10240;
/// A block marks so many rows as padding, when there are enough blocks.
constexpr int kBlankPerBlock = 4096;
/// One block marks up to this many alone, rather than pay for a second launch.
constexpr int kOneTileMaxRows = 32768;

// The next constants belong to cumsum.

constexpr int kCumsumThreads = 256;
/// A thread holds so many consecutive rows in registers.
constexpr int kCumsumRun = 8;
/// A matrix that this many columns per block can finish in two steps is cut that narrow.
constexpr int kCumsumNarrowLanes = 8;
/// Every block adds up the chunks above it, so their number must stay small.
constexpr int kCumsumMaxChunks = 128;

}  // namespace tokenyard::detail::cuda
