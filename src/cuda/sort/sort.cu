#include <algorithm>
#include <bit>

#include "cuda/common/grid.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/counted_tile.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail::cuda {
namespace {

/// A block ranks one tile and writes its row of counts. Blocks beyond the tiles only fill `blank`.
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerSm)
    count_kernel(IdSequence sequence, int shift, int32_t mask, DigitCount::Result out,
                 Blank blank) {
  __shared__ TileRanker::Storage storage;
  const TileRanker ranker(storage, out.bins);
  await_inputs();
  if (static_cast<int32_t>(blockIdx.x) < out.tiles) {
    const IdTile tile(sequence.size(), out.tile_size);
    int32_t bins[kTileRounds];
    int32_t ranks[kTileRounds];
    tile.load_keys(sequence, bins);
#pragma unroll
    for (int32_t& bin : bins) bin = (bin >> shift) & mask;
    int32_t* counts = out.counts + int64_t{blockIdx.x} * out.stride;
    if (static_cast<int>(threadIdx.x) < out.stride - out.bins) counts[out.bins + threadIdx.x] = 0;
    ranker.rank(tile, bins, ranks, [&](int bin, int32_t total) { counts[bin] = total; });
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      if (tile.has(r)) out.ranks[tile.position(r)] = bins[r] << 16 | ranks[r];
    }
  }
  fill_blank(blank.data, blank.size);
}

/// This moves a tile's keys and slots to their places for this digit. `in` is null in the first
/// pass.
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerSm)
    move_kernel(IdSequence sequence, const Sorted::Entry* in, DigitCount::Result counted,
                Sorted::Entry* out) {
  __shared__ int32_t offsets[kMaxBins];
  const IdTile tile(sequence.size(), counted.tile_size);
  await_inputs();
  int32_t keys[kTileRounds];
  int32_t own_slots[kTileRounds];
#pragma unroll
  for (int r = 0; r < kTileRounds; ++r) {
    if (!tile.has(r)) continue;
    own_slots[r] = in != nullptr ? in[tile.position(r)].slot : sequence.slot(tile.position(r));
  }
  tile.load_keys(sequence, keys);
  const CountedTile own(tile, counted, offsets);
  lay_out_bins(
      counted.bins, [&](int bin) { return offsets[bin]; },
      [&](int bin, int32_t offset) { offsets[bin] = offset; });
#pragma unroll
  for (int r = 0; r < kTileRounds; ++r) {
    if (!tile.has(r)) continue;
    out[offsets[own.bins[r]] + own.ranks[r]] = {keys[r], own_slots[r]};
  }
}

/// A thread looks at one position of the sorted keys, and writes the start of each key that begins
/// there. Its warp helps with any run of absent keys.
__global__ void __launch_bounds__(kIndexThreads)
    starts_kernel(const Sorted::Entry* entries, int32_t size, int32_t limit, int32_t* starts) {
  const int64_t position = grid_index();
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  await_inputs();
  const int32_t key = position < size ? entries[position].key : limit;
  const int32_t previous = position == 0      ? -1
                           : position <= size ? entries[position - 1].key
                                              : limit;
  if (previous < key) starts[key] = static_cast<int32_t>(position);
  for (uint32_t gaps = ballot(previous + 1 < key); gaps != 0; gaps &= gaps - 1) {
    const int owner = __ffs(static_cast<int>(gaps)) - 1;
    const int64_t end = shuffle(key, owner);
    for (int64_t absent = int64_t{shuffle(previous, owner)} + 1 + lane; absent < end;
         absent += kWarp) {
      starts[absent] = static_cast<int32_t>(position - lane + owner);
    }
  }
}

__global__ void __launch_bounds__(kIndexThreads) blank_kernel(Blank blank) {
  await_inputs();
  fill_blank(blank.data, blank.size);
}

/// Scratch has room for short tiles, so that its size does not depend on the device.
DigitCount::Result lay_out_counts(Arena& arena, int32_t size, int32_t bins) {
  const auto stride = static_cast<int32_t>(round_up(bins, 4));
  auto* counts = arena.take<int32_t>(ceil_div(size, kShortTileSize) * stride);
  return {.ranks = arena.take<int32_t>(size), .counts = counts, .bins = bins, .stride = stride};
}

DigitCount::Result cut_into_tiles(DigitCount::Result result, int32_t size) {
  const int multiprocessors = device_info().multiprocessors;
  const auto waves = [&](int tile) { return ceil_div(ceil_div(size, tile), multiprocessors); };
  const bool is_short =
      waves(kShortTileSize) <= kShortTileWaves && waves(kShortTileSize) == waves(kTileSize);
  result.tile_size = is_short ? kShortTileSize : kTileSize;
  result.tiles = static_cast<int32_t>(ceil_div(size, result.tile_size));
  result.is_running = int64_t{result.tiles} * result.stride > kMaxCountsPerBlock;
  return result;
}

/// The last digit has one more bin, for the key `limit`.
int key_bits(int32_t limit) {
  return static_cast<int>(std::bit_width(static_cast<uint32_t>(limit - (limit > 0 ? 1 : 0)) | 1U));
}

}  // namespace

void launch_blank(const Cuda& device, Blank blank) {
  launch<blank_kernel>(device, ceil_div(blank.size, kBlankPerBlock), kIndexThreads, blank);
}

DigitCount::DigitCount(Arena& arena, int32_t size, int32_t bins)
    : result_(lay_out_counts(arena, size, bins)),
      sums_(arena, ceil_div(size, kShortTileSize), bins) {}

DigitCount::Result DigitCount::run(const Cuda& device, const IdSequence& sequence, int shift,
                                   int32_t mask, Blank blank) const {
  const Result result = cut_into_tiles(result_, sequence.size());
  const int64_t blocks = std::max<int64_t>(result.tiles, ceil_div(blank.size, kBlankPerBlock));
  launch<count_kernel>(device, blocks, kTileThreads, sequence, shift, mask, result, blank);
  const Matrix running(result.counts, DType::kInt32, result.tiles, result.bins, result.stride);
  if (result.is_running) sums_.run(device, {running, running, 0});
  return result;
}

RadixSort::RadixSort(Arena& arena, int32_t size, int32_t limit)
    : passes_(static_cast<int>(ceil_div(key_bits(limit), kDigitBits))),
      digit_bits_(static_cast<int>(ceil_div(key_bits(limit), passes_))),
      count_(arena, size, (1 << digit_bits_) + 1),
      starts_(arena.take<int32_t>(int64_t{limit} + 1)),
      entries_{arena.take<Sorted::Entry>(size), arena.take<Sorted::Entry>(size)} {}

Sorted RadixSort::run(const Cuda& device, const IdSequence& sequence, Blank blank) const {
  const int32_t size = sequence.size();
  IdSequence input = sequence;
  Sorted sorted{nullptr, starts_};
  for (int pass = 0; pass < passes_; ++pass) {
    const int32_t mask = pass + 1 < passes_ ? (1 << digit_bits_) - 1 : ~0;
    const DigitCount::Result counted =
        count_.run(device, input, pass * digit_bits_, mask, pass == 0 ? blank : Blank{});
    launch<move_kernel>(device, counted.tiles, kTileThreads, input, sorted.entries, counted,
                        entries_[pass % 2]);
    sorted.entries = entries_[pass % 2];
    input = {{sorted.entries, DType::kInt32, size, 1, 2}, sequence.limit, false};
  }
  launch<starts_kernel>(device, ceil_div(int64_t{size} + 1, kIndexThreads), kIndexThreads,
                        sorted.entries, size, sequence.limit, starts_);
  return sorted;
}

}  // namespace tokenyard::detail::cuda
