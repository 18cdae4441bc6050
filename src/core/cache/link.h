// A Link is the way from host memory to a cache's device.
#pragma once

#include <cstring>
#include <span>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail {

/// This one serves a device that shares the host's memory, and does all its work at once.
class Link {
 public:
  Link() = default;
  virtual ~Link() = default;
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  virtual void pin(std::span<const std::byte> /*host*/) {}
  /// This gives the address at which the device reads it, or null if it is not pinned.
  [[nodiscard]] virtual const std::byte* mapped(const std::byte* host) const { return host; }

  /// This puts the device's work behind that of the last call, and returns true. While a graph is
  /// being captured, it does nothing and returns false.
  virtual bool enter(const Device& /*device*/) { return true; }

  /// Copies run beside the device's work. Later ones start after the work that is queued so far.
  virtual void start_copies(const Device& /*device*/) {}
  /// Both are matrices of bytes.
  virtual void copy(const Matrix& to, const ConstMatrix& from) {
    for (int64_t row = 0; row < to.rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to.data) + row * to.stride,
                  static_cast<const std::byte*>(from.data) + row * from.stride, to.cols);
    }
  }
  /// The device's later work starts after the copies that are queued so far.
  virtual void await_copies(const Device& /*device*/) {}

  /// This waits for the device.
  [[nodiscard]] virtual int64_t read(const int64_t* on_device) const { return *on_device; }
};

}  // namespace tokenyard::detail
