// A Device says where an operation runs. Every pointer in a call must be readable from it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <variant>

namespace tokenyard {

/// This does the work items [begin, end). It never throws.
using RangeBody = std::function<void(int64_t begin, int64_t end)>;

/// This calls `body` on disjoint ranges that cover [0, count), from any threads, and returns when
/// all are done. A range of fewer than `grain` items is not worth a thread.
using ParallelFor = std::function<void(int64_t count, int64_t grain, const RangeBody& body)>;

/// This is a ParallelFor on `num_threads` threads, or on one per core if that is 0. It uses
/// OpenMP's pool if the library was built with it, and otherwise starts threads for each call.
ParallelFor threads(int num_threads = 0);

/// This is the host. Without a `parallel_for`, the calling thread does all the work.
struct Cpu {
  ParallelFor parallel_for = nullptr;
};

/// This is the current CUDA device. Calls queue their work on `stream`, a cudaStream_t, and never
/// wait.
struct Cuda {
  void* stream = nullptr;
};

using Device = std::variant<Cpu, Cuda>;

/// This is working memory on the device, 16-byte aligned, with any content. A call uses it until
/// its work is done and keeps nothing in it.
using Scratch = std::span<std::byte>;

}  // namespace tokenyard
