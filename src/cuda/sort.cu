#include <algorithm>
#include <bit>

#include "cuda/counted_tile.cuh"
#include "cuda/grid.cuh"
#include "cuda/launch.cuh"
#include "cuda/sort.h"

namespace tokenyard::detail::cuda {
namespace {

/// A block ranks one tile and writes its row of counts. Blocks beyond the tiles only fill `blank`.
__global__ void __launch_bounds__(kTileThreads)
    count_kernel(IdSequence sequence, int shift, int32_t mask, DigitCount::Result out,
                 Blank blank) {
  __shared__ TileRanker::Storage storage;
  const TileRanker ranker(storage, out.bins);
  await_inputs();
  if (static_cast<int32_t>(blockIdx.x) < out.tiles) {
    const Tile tile(sequence.size());
    int32_t bins[kTileRounds];
    int32_t ranks[kTileRounds];
    tile.load_keys(sequence, bins);
#pragma unroll
    for (int32_t& bin : bins) bin = (bin >> shift) & mask;
    int32_t* counts = out.running + int64_t{blockIdx.x} * out.bins;
    ranker.rank(tile, bins, ranks, [&](int bin, int32_t total) { counts[bin] = total; });
#pragma unroll
    for (int r = 0; r < kTileRounds; ++r) {
      if (tile.has(r)) out.ranks[tile.position(r)] = bins[r] << 16 | ranks[r];
    }
  }
  fill_blank(blank.data, blank.size);
}

/// Moves a tile's keys and slots to their places for this digit. `slots` is null in the first pass.
__global__ void __launch_bounds__(kTileThreads)
    move_kernel(IdSequence sequence, const int32_t* slots, DigitCount::Result counted,
                int32_t* keys_out, int32_t* slots_out) {
  __shared__ int32_t offsets[kMaxBins];
  const Tile tile(sequence.size());
  await_inputs();
  int32_t keys[kTileRounds];
  int32_t own_slots[kTileRounds];
#pragma unroll
  for (int r = 0; r < kTileRounds; ++r) {
    if (!tile.has(r)) continue;
    own_slots[r] = slots != nullptr ? slots[tile.position(r)] : sequence.slot(tile.position(r));
  }
  tile.load_keys(sequence, keys);
  const CountedTile own(tile, counted, offsets);
  lay_out_bins(
      counted.bins, [&](int bin) { return offsets[bin]; },
      [&](int bin, int32_t offset) { offsets[bin] = offset; });
#pragma unroll
  for (int r = 0; r < kTileRounds; ++r) {
    if (!tile.has(r)) continue;
    const int32_t place = offsets[own.bins[r]] + own.ranks[r];
    keys_out[place] = keys[r];
    slots_out[place] = own_slots[r];
  }
}

/// A thread finds where one key starts. It searches kWays ways at once, as the time goes to
/// latency.
__global__ void __launch_bounds__(kIndexThreads)
    starts_kernel(const int32_t* keys, int32_t size, int32_t limit, int32_t* starts) {
  constexpr int kWays = 8;
  const int64_t key = grid_index();
  await_inputs();
  if (key > limit) return;
  int64_t below = 0;  // keys known to be smaller
  int64_t step = 1;
  while (step * kWays <= size) step *= kWays;
  for (; step > 0; step /= kWays) {
    int smaller = 0;
#pragma unroll
    for (int way = 1; way < kWays; ++way) {
      const int64_t probe = below + way * step - 1;
      smaller += (probe < size ? keys[probe] : limit) < key ? 1 : 0;
    }
    below += smaller * step;
  }
  starts[key] = static_cast<int32_t>(below);
}

__global__ void __launch_bounds__(kIndexThreads) blank_kernel(Blank blank) {
  await_inputs();
  fill_blank(blank.data, blank.size);
}

int key_bits(int32_t limit) {
  return static_cast<int>(std::bit_width(static_cast<uint32_t>(limit) | 1U));
}

}  // namespace

void launch_blank(const Cuda& device, Blank blank) {
  launch<blank_kernel>(device, ceil_div(blank.size, kBlankPerBlock), kIndexThreads, blank);
}

DigitCount::DigitCount(Arena& arena, int32_t size, int32_t bins)
    : result_{arena.take(size), arena.take(ceil_div(size, kTileSize) * bins),
              static_cast<int32_t>(ceil_div(size, kTileSize)), bins},
      sums_(arena, result_.tiles, bins) {}

DigitCount::Result DigitCount::run(const Cuda& device, const IdSequence& sequence, int shift,
                                   int32_t mask, Blank blank) const {
  const int64_t blocks = std::max<int64_t>(result_.tiles, ceil_div(blank.size, kBlankPerBlock));
  launch<count_kernel>(device, blocks, kTileThreads, sequence, shift, mask, result_, blank);
  const Matrix running(result_.running, DType::kInt32, result_.tiles, result_.bins);
  if (result_.tiles > 1) sums_.run(device, {running, running, 0});
  return result_;
}

RadixSort::RadixSort(Arena& arena, int32_t size, int32_t limit)
    : passes_(static_cast<int>(ceil_div(key_bits(limit), kDigitBits))),
      digit_bits_(static_cast<int>(ceil_div(key_bits(limit), passes_))),
      count_(arena, size, 1 << digit_bits_),
      starts_(arena.take(int64_t{limit} + 1)),
      keys_{arena.take(size), arena.take(size)},
      slots_{arena.take(size), arena.take(size)} {}

Sorted RadixSort::run(const Cuda& device, const IdSequence& sequence, Blank blank) const {
  const int32_t size = sequence.size();
  IdSequence input = sequence;
  Sorted sorted{nullptr, nullptr, starts_};
  for (int pass = 0; pass < passes_; ++pass) {
    const DigitCount::Result counted = count_.run(
        device, input, pass * digit_bits_, (1 << digit_bits_) - 1, pass == 0 ? blank : Blank{});
    launch<move_kernel>(device, counted.tiles, kTileThreads, input, sorted.slots, counted,
                        keys_[pass % 2], slots_[pass % 2]);
    sorted.keys = keys_[pass % 2];
    sorted.slots = slots_[pass % 2];
    input = {{sorted.keys, DType::kInt32, size, 1}, sequence.limit, false};
  }
  launch<starts_kernel>(device, ceil_div(int64_t{sequence.limit} + 1, kIndexThreads), kIndexThreads,
                        sorted.keys, size, sequence.limit, starts_);
  return sorted;
}

}  // namespace tokenyard::detail::cuda
