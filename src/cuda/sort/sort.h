// These sort an id sequence stably on the GPU.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/plan/jobs.h"
#include "cuda/sort/cumsum.h"
#include "cuda/sort/tuning.h"

namespace tokenyard::detail::cuda {

/// This int32 array is to be set to -1.
struct Blank {
  int32_t* data = nullptr;
  int32_t size = 0;
};

void launch_blank(const Cuda& device, Blank blank);

/// These are the first two steps of a counting sort by one digit of the keys, for a non-empty
/// sequence.
class DigitCount {
 public:
  struct Result {
    int32_t* ranks;   // Each position has its bin << 16 | its rank within its tile and bin.
    int32_t* counts;  // These are [tiles, bins], aligned for vectors.
    int32_t tile_size = 0;
    int32_t tiles = 0;
    int32_t bins;
    int32_t stride;
    bool is_running = false;  // If it is true, a row of counts includes the rows above.
  };

  DigitCount(Arena& arena, int32_t size, int32_t bins);

  /// The bin is (key >> shift) & mask. `blank` is filled on the way.
  Result run(const Cuda& device, const IdSequence& sequence, int shift, int32_t mask,
             Blank blank) const;

 private:
  Result result_;
  ColumnSums sums_;
};

/// The slots with key i are entries[starts[i]] up to entries[starts[i + 1]], in sequence order.
/// Skipped ones follow from starts[limit] on.
struct Sorted {
  struct alignas(8) Entry {
    int32_t key;
    int32_t slot;
  };

  const Entry* entries;
  const int32_t* starts;
};

/// This sorts by one digit after another, for keys too many to count at once. It is made of the
/// plan's own kernels, which suit these sizes better than cub::DeviceRadixSort's.
class RadixSort {
 public:
  RadixSort(Arena& arena, int32_t size, int32_t limit);
  Sorted run(const Cuda& device, const IdSequence& sequence, Blank blank = {}) const;

 private:
  int passes_;
  int digit_bits_;
  DigitCount count_;
  int32_t* starts_;
  Sorted::Entry* entries_[2];
};

}  // namespace tokenyard::detail::cuda
