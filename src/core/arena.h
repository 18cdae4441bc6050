#pragma once

#include <cstddef>
#include <cstdint>

#include "tokenyard/device.h"

namespace tokenyard::detail {

/// Cuts scratch into 16-byte aligned int32 arrays. Without memory it only counts, so that one piece
/// of code gives both the size of an operation's scratch and its layout.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Scratch scratch) : base_(reinterpret_cast<int32_t*>(scratch.data())) {}

  int32_t* take(int64_t count) {
    int32_t* array = base_ != nullptr ? base_ + used_ : nullptr;
    used_ += (count + 3) / 4 * 4;
    return array;
  }

  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(used_) * sizeof(int32_t); }

 private:
  int32_t* base_ = nullptr;
  int64_t used_ = 0;
};

/// The bytes that `Layout(arena, shape...)` takes from its arena.
template <class Layout, class... Shape>
size_t layout_bytes(Shape... shape) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, shape...);
  return arena.bytes();
}

}  // namespace tokenyard::detail
