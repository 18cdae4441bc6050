#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>

#include "core/common.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cpu {

/// Elements below which waking a thread costs more than it saves.
constexpr int64_t kElementsPerTask = 32768;

/// The most chunks that a scan is cut into. Each one costs a row of scratch.
constexpr int64_t kMaxChunks = 64;

/// Calls body(i) for each i in [0, count), where one call touches about `cost` elements.
template <class Body>
void for_each(const Cpu& device, int64_t count, int64_t cost, Body&& body) {
  const auto run = [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) body(i);
  };
  const int64_t grain = ceil_div(kElementsPerTask, std::max<int64_t>(cost, 1));
  if (device.parallel_for && count > grain) {
    device.parallel_for(count, grain, std::cref(run));
  } else {
    run(0, count);
  }
}

/// An even cut of [0, size) that depends on sizes alone, never on the number of threads.
struct Chunks {
  int64_t size;
  int64_t count;

  Chunks(int64_t total, int64_t least)
      : size(total), count(std::clamp<int64_t>(total / least, 1, kMaxChunks)) {}

  [[nodiscard]] int64_t begin(int64_t chunk) const { return size * chunk / count; }
  [[nodiscard]] int64_t end(int64_t chunk) const { return begin(chunk + 1); }
};

}  // namespace tokenyard::detail::cpu
