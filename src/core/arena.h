#pragma once

#include <cstddef>
#include <cstdint>

#include "core/common.h"
#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail {

/// An Arena cuts scratch into 16-byte aligned arrays. Without memory it only counts, so that one
/// piece of code gives both the size of an operation's scratch and its layout.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Scratch scratch) : base_(scratch.data()) {}

  template <class T>
  T* take(int64_t count) {
    static_assert(alignof(T) <= kAlignment);
    return static_cast<T*>(take_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  /// This takes a dense matrix, which starts on a cache line if the scratch does.
  Matrix matrix(DType dtype, int64_t rows, int64_t cols) {
    used_ = round_up(used_, kLineBytes);
    return {take_bytes(rows * cols * size_of(dtype)), dtype, rows, cols};
  }

  [[nodiscard]] size_t bytes() const { return static_cast<size_t>(used_); }

 private:
  static constexpr int64_t kAlignment = 16;
  static constexpr int64_t kLineBytes = 256;

  void* take_bytes(int64_t bytes) {
    void* memory = base_ != nullptr ? base_ + used_ : nullptr;
    used_ += round_up(bytes, kAlignment);
    return memory;
  }

  std::byte* base_ = nullptr;
  int64_t used_ = 0;
};

/// This counts the bytes that `Layout(arena, shape...)` takes from its arena.
template <class Layout, class... Shape>
size_t layout_bytes(const Shape&... shape) {
  Arena arena;
  [[maybe_unused]] const Layout layout(arena, shape...);
  return arena.bytes();
}

}  // namespace tokenyard::detail
