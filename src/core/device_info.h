#pragma once

namespace tokenyard::detail {

/// What the choice of a kernel and of its grid may depend on.
struct DeviceInfo {
  int capability;  // 90 for Hopper
  int multiprocessors;
  int shared_bytes;      // the most that a block may have
  bool runs_sm90_gemms;  // whether it is Hopper, and this build has those kernels

  /// Enough small blocks to keep every multiprocessor busy.
  [[nodiscard]] int blocks_to_fill() const { return 2 * multiprocessors; }
};

/// That of the current CUDA device.
DeviceInfo device_info();

}  // namespace tokenyard::detail
