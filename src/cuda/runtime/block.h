#pragma once

namespace tokenyard::detail::cuda {

/// A block may have this much shared memory without asking for more.
constexpr int kPlainSharedBytes = 48 << 10;

/// This is the shape of a kernel's blocks. A plain number of threads converts to it.
struct Block {
  int threads;
  int shared_bytes;  // These are dynamic, up to DeviceInfo's limit.
  /// This is for a kernel that has no use for L1, and wants as much of it as shared memory as it
  /// can get.
  bool prefers_shared = false;
  int cluster = 1;  // On Hopper, so many blocks run together.

  constexpr Block(int num_threads, int dynamic_bytes = 0)
      : threads(num_threads), shared_bytes(dynamic_bytes) {}
};

}  // namespace tokenyard::detail::cuda
