#pragma once

namespace tokenyard::detail {

/// The choice of a kernel and of its grid may depend on these facts.
struct DeviceInfo {
  int capability;  // It is 90 for Hopper.
  int multiprocessors;
  int shared_bytes;      // A block may have this many.
  bool runs_sm90_gemms;  // It is true on Hopper, if this build has those kernels.

  /// So many small blocks keep every multiprocessor busy.
  [[nodiscard]] int blocks_to_fill() const { return 2 * multiprocessors; }
};

/// This describes the current CUDA device.
DeviceInfo device_info();

}  // namespace tokenyard::detail
