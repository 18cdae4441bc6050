#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "core/arena.h"
#include "core/common.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cpu {

/// Below so many elements, waking a thread costs more than it saves.
constexpr int64_t kElementsPerTask = 32768;

/// A scan is cut into at most so many chunks. Each one costs a row of scratch.
constexpr int64_t kMaxChunks = 64;

/// This calls body(begin, end) on ranges that cover [0, count). An item touches about `cost`
/// elements.
template <class Body>
void for_ranges(const Cpu& device, int64_t count, int64_t cost, const Body& body) {
  const int64_t grain = ceil_div(kElementsPerTask, std::max<int64_t>(cost, 1));
  if (device.parallel_for && count > grain) {
    device.parallel_for(count, grain, std::cref(body));
  } else {
    body(0, count);
  }
}

template <class Body>
void for_each(const Cpu& device, int64_t count, int64_t cost, const Body& body) {
  for_ranges(device, count, cost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  });
}

/// This is for items of uneven cost, which threads claim as they go. Each thread that finds work
/// calls make_worker(), and then worker(item) for each of its items.
template <class MakeWorker>
void for_claimed(const Cpu& device, int64_t count, int64_t cost, const MakeWorker& make_worker) {
  std::atomic<int64_t> next = 0;
  for_ranges(device, count, cost, [&](int64_t, int64_t) {
    if (next >= count) return;
    auto worker = make_worker();
    for (int64_t item = next++; item < count; item = next++) worker(item);
  });
}

struct ColumnRange {
  int64_t first;
  int64_t width;
};

/// These are work items of one token each, or of part of one when tokens are few or very wide.
struct ColumnSplit {
  static constexpr int64_t kMostColumns = 4096;  // The sums of so many fit on the stack.
  static constexpr int64_t kColumnStep = 512;
  static constexpr int64_t kWantedItems = 64;

  int64_t num_tokens;
  int64_t hidden;
  int64_t width;
  int64_t parts;

  ColumnSplit(int64_t tokens, int64_t columns) : num_tokens(tokens), hidden(columns) {
    const int64_t wanted = std::max(ceil_div(kWantedItems, std::max<int64_t>(tokens, 1)),
                                    ceil_div(hidden, kMostColumns));
    width = std::max(round_up(ceil_div(hidden, wanted), kColumnStep), kColumnStep);
    parts = std::max<int64_t>(ceil_div(hidden, width), 1);
    width = std::min(width, hidden);
  }

  [[nodiscard]] int64_t items() const { return num_tokens * parts; }
  [[nodiscard]] int32_t token(int64_t item) const { return static_cast<int32_t>(item / parts); }
  [[nodiscard]] ColumnRange columns(int64_t item) const {
    const int64_t first = item % parts * width;
    return {first, std::min(width, hidden - first)};
  }
};

/// This cuts [0, size) evenly, by sizes alone, and never by the number of threads.
struct Chunks {
  int64_t size;
  int64_t count;

  Chunks(int64_t total, int64_t least)
      : size(total), count(std::clamp<int64_t>(total / least, 1, kMaxChunks)) {}

  [[nodiscard]] int64_t begin(int64_t chunk) const { return size * chunk / count; }
  [[nodiscard]] int64_t end(int64_t chunk) const { return begin(chunk + 1); }

  /// This turns each chunk's value, `stride` apart, into `start` plus those before it, and returns
  /// the total.
  template <class T>
  T accumulate(T* values, int64_t stride, T start) const {
    for (int64_t chunk = 0; chunk < count; ++chunk)
      start += std::exchange(values[chunk * stride], start);
    return start;
  }
};

/// These are chunks of a matrix's rows, and scratch for a count of each column in each chunk.
struct ChunkCounts {
  Chunks chunks;
  int32_t* counts;

  ChunkCounts(Arena& arena, int64_t rows, int64_t cols)
      : chunks(rows, ceil_div(kElementsPerTask, cols)),
        counts(arena.take<int32_t>(chunks.count * cols)) {}
};

}  // namespace tokenyard::detail::cpu
