#pragma once

namespace tokenyard::detail::cuda {

/// The shared memory that a block may have without asking for more.
constexpr int kPlainSharedBytes = 48 << 10;

/// The shape of a kernel's blocks. A plain number of threads converts to it.
struct Block {
  int threads;
  int shared_bytes;  // dynamic, up to DeviceInfo's limit
  /// For a kernel that has no use for L1, and wants as much of it as shared memory as it can get.
  bool prefers_shared = false;
  int cluster = 1;  // blocks that run together, on Hopper

  constexpr Block(int num_threads, int dynamic_bytes = 0)
      : threads(num_threads), shared_bytes(dynamic_bytes) {}
};

}  // namespace tokenyard::detail::cuda
