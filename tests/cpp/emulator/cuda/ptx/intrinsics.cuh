// The host twin of src/cuda/ptx/intrinsics.cuh.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "cpu/runtime/convert.h"
#include "runtime.h"
#include "support/e4m3.h"

namespace tokenyard::detail::cuda {

using cpu::narrow;
using cpu::widen;

inline void await_inputs() { emulator::note_await(); }

/// Reads the byte, so that a stray address is caught.
inline void prefetch_to_l2(const void* address) {
  [[maybe_unused]] const char byte = *static_cast<const volatile char*>(address);
}

inline void hold_in_l2(const void* address) { prefetch_to_l2(address); }

inline int32_t peek(const int32_t* address) { return *address; }

inline uint4 load_non_temporal(const uint4* address) { return *address; }
inline uint4 load_last_use(const uint4* address) { return *address; }
template <class T>
T load_global(const T* address) {
  return *address;
}
inline void store_held(float* address, float value) { *address = value; }
inline void store_non_temporal(uint4* address, uint4 value) { *address = value; }

inline uint32_t ballot(bool vote) {
  const emulator::WarpValues& votes = emulator::exchange(vote ? 1 : 0);
  uint32_t mask = 0;
  for (size_t lane = 0; lane < votes.size(); ++lane)
    mask |= static_cast<uint32_t>(votes[lane]) << lane;
  return mask;
}

template <class T>
T shuffle(T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, &emulator::exchange(bits).at(lane), sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, static_cast<int>(threadIdx.x % 32) ^ mask);
}

template <class T>
T shuffle_up(T value, int distance) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  return shuffle(value, lane >= distance ? lane - distance : lane);
}

inline uint32_t warp_max(uint32_t value) {
  return static_cast<uint32_t>(std::ranges::max(emulator::exchange(value)));
}
inline uint32_t warp_min(uint32_t value) { return ~warp_max(~value); }
inline int warp_sum(int value) {
  const emulator::WarpValues& values = emulator::exchange(value);
  return static_cast<int>(std::accumulate(values.begin(), values.end(), uint64_t{0}));
}

template <class T>
T* shared_memory() {
  return reinterpret_cast<T*>(emulator::dynamic_shared.data());
}

inline float quick_exp2(float x) { return std::exp2(x); }
inline float quick_inverse(float x) { return 1 / x; }

template <class S>
S add_product(S sum, S a, S b) {
  return sum + a * b;
}

/// An mma on values of T. A lane's two words hold a quarter of a line's K.
template <class T>
void multiply_fragments(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  const auto gather = [](uint32_t low, uint32_t high) {
    return emulator::WarpValues(emulator::exchange(low | uint64_t{high} << 32));
  };
  const emulator::WarpValues rows[] = {gather(a.x, a.z), gather(a.y, a.w)};
  const emulator::WarpValues columns = gather(b0, b1);
  const uint32_t lane = threadIdx.x % 32;
  for (uint32_t i = 0; i < 4; ++i) {
    constexpr int kTileK = 32 / sizeof(T);
    T row[kTileK];
    T column[kTileK];
    std::memcpy(row, &rows[i / 2][lane / 4 * 4], sizeof(row));
    std::memcpy(column, &columns[(lane % 4 * 2 + i % 2) * 4], sizeof(column));
    for (int k = 0; k < kTileK; ++k) sums[i] += widen(row[k]) * widen(column[k]);
  }
}

template <class T>
void mma(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1) {
  multiply_fragments<T>(sums, a, b0, b1);
}

template <class T>
uint32_t narrow_pair(float low, float high) {
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
}

template <class T>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto of = [&](int shift) {
    const auto half = [&](uint32_t word) { return widen(T{static_cast<uint16_t>(word >> shift)}); };
    return std::fma(half(a), half(b), half(c));
  };
  return narrow_pair<T>(of(0), of(16));
}

inline int opaque(int value) { return value; }

inline uint32_t repeat_half(uint32_t word, int half) {
  return (word >> 16 * half & 0xffff) * 0x00010001;
}

inline uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  return (set & mask) | (clear & ~mask);
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i, choices >>= 4) {
    const auto byte = static_cast<uint8_t>((uint64_t{high} << 32 | low) >> (choices & 7) * 8);
    word |= ((choices & 8) == 0 ? byte : byte / 128 * 255U) << 8 * i;
  }
  return word;
}

inline uint32_t masked_or(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

/// As on Ampere, whose way would otherwise go untested.
constexpr bool kConvertsE4m3 = false;
uint32_t halves_of_e4m3(uint32_t codes, int half);

inline uint32_t to_e4m3_pair(float low, float high) {
  return test::to_e4m3(low) | test::to_e4m3(high) << 8;
}

}  // namespace tokenyard::detail::cuda
