// The host twin of src/cuda/ptx/tensor_cores.cuh. A copy lands only when it is waited for.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <vector>

#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

using SharedAddress = uint32_t;

inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(static_cast<const char*>(pointer) - shared_memory<char>());
}

struct Copies {
  struct Copy {
    SharedAddress to;
    uint4 value;
  };

  std::vector<Copy> open;
  std::deque<std::vector<Copy>> groups;

  static Copies& own() {
    static std::array<Copies, 1024> all;
    return all[threadIdx.x];
  }
};

/// It spoils its target at once, as a copy that lands early would.
inline void copy_async(SharedAddress to, const void* from, bool is_real) {
  Copies::own().open.push_back({to, is_real ? *static_cast<const uint4*>(from) : uint4{}});
  std::memset(shared_memory<char>() + to, 0xff, sizeof(uint4));
}

template <class T>
const T* rows_on(const T* base, int32_t rows, int32_t stride) {
  return base + int64_t{rows} * stride / static_cast<int64_t>(sizeof(T));
}

inline void commit_copies() {
  Copies& copies = Copies::own();
  copies.groups.emplace_back().swap(copies.open);
}

template <int kPending>
void await_copies() {
  for (auto& groups = Copies::own().groups; groups.size() > kPending; groups.pop_front()) {
    for (const auto& [to, value] : groups.front())
      *reinterpret_cast<uint4*>(shared_memory<char>() + to) = value;
  }
}

template <bool kTransposes>
uint4 load_matrices(SharedAddress row) {
  const emulator::WarpValues rows = emulator::exchange(row);
  const uint32_t lane = threadIdx.x % 32;
  const auto word = [&](uint32_t matrix) {
    const auto value = [&](uint32_t i) -> uint32_t {
      const uint32_t along = lane % 4 * 2 + i;
      const char* line =
          shared_memory<char>() + rows[8 * matrix + (kTransposes ? along : lane / 4)];
      return reinterpret_cast<const uint16_t*>(line)[kTransposes ? lane / 4 : along];
    };
    return value(0) | value(1) << 16;
  };
  const uint4 words{word(0), word(1), word(2), word(3)};
  __syncwarp();  // no lane goes on to overwrite what another has yet to read
  return words;
}

inline uint32_t to_tf32(float value) { return (__float_as_uint(value) + 0x1000) & ~0x1fffU; }

inline void mma_tf32(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  multiply_fragments<float>(sums, a, b0, b1);
}

}  // namespace tokenyard::detail::cuda
