// This wraps everything that only a GPU can do. tests/cpp/emulator has a host twin of this file.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "core/common.h"

namespace tokenyard::detail::cuda {

/// Kernels launch before their predecessor ends (see launch.cuh), so each must call this before it
/// reads or writes global memory. It then lets the next kernel launch early too. Calling it again
/// does nothing.
__device__ __forceinline__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// This is a hint that changes no result, so it may come before await_inputs().
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// This does the same, and L2 should evict the line last.
__device__ __forceinline__ void hold_in_l2(const void* address) {
  asm volatile("prefetch.global.L2::evict_last [%0];" ::"l"(address));
}

/// This may come before await_inputs(). The value may then be out of date, so it can only feed a
/// hint. It passes L1 by, where it would outlast the wait.
__device__ __forceinline__ int32_t peek(const int32_t* address) {
  int32_t value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address));
  return value;
}

/// This is a store that L2 should write back first.
__device__ __forceinline__ void store_non_temporal(uint4* address, uint4 value) {
  __stcs(address, value);
}

/// This is a store that L2 should write back last.
__device__ __forceinline__ void store_held(float* address, float value) {
  asm volatile(
      "{.reg .b64 policy;\n\tcreatepolicy.fractional.L2::evict_last.b64 policy, 1.0;\n\t"
      "st.global.L2::cache_hint.f32 [%0], %1, policy;}" ::"l"(address),
      "f"(value));
}

/// This is a load after which L2 should evict the data first.
__device__ __forceinline__ uint4 load_last_use(const uint4* address) { return __ldcs(address); }

/// This is for long runs that are read once. It passes L1 by, and asks DRAM for the 256 bytes
/// around it.
__device__ __forceinline__ uint4 load_non_temporal(const uint4* address) {
  uint4 value;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(address));
  return value;
}

/// This tells the compiler that the address is global, where it cannot see that.
template <class T>
__device__ __forceinline__ T load_global(const T* address) {
  return __ldca(address);
}

// The whole warp must make each of these calls together.
__device__ __forceinline__ uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

template <class T>
__device__ __forceinline__ T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <class T>
__device__ __forceinline__ T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

template <class T>
__device__ __forceinline__ T shuffle_up(T value, int distance) {
  return __shfl_up_sync(~0U, value, distance);
}

__device__ __forceinline__ uint32_t warp_max(uint32_t value) {
  return __reduce_max_sync(~0U, value);
}
__device__ __forceinline__ uint32_t warp_min(uint32_t value) {
  return __reduce_min_sync(~0U, value);
}

__device__ __forceinline__ int warp_sum(int value) { return __reduce_add_sync(~0U, value); }

/// This is the block's dynamic shared memory.
template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

/// This is sum + a * b with the product rounded, not fused, which gives the same bits as the CPU.
__device__ __forceinline__ float add_product(float sum, float a, float b) {
  return __fadd_rn(sum, __fmul_rn(a, b));
}

__device__ __forceinline__ double add_product(double sum, double a, double b) {
  return __dadd_rn(sum, __dmul_rn(a, b));
}

// These two are single instructions, good to about two units in the last place.
__device__ __forceinline__ float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float quick_inverse(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float widen(float value) { return value; }
__device__ __forceinline__ double widen(double value) { return value; }
__device__ __forceinline__ float widen(Half value) {
  return __half2float(__ushort_as_half(value.bits));
}
__device__ __forceinline__ float widen(BFloat16 value) {
  return __uint_as_float(uint32_t{value.bits} << 16);
}

template <class T>
__device__ __forceinline__ T narrow(Sum<T> value) {
  if constexpr (std::is_same_v<T, Half>) {
    return {__half_as_ushort(__float2half_rn(value))};
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
  } else {
    return value;
  }
}

/// This adds a [16, 16] times b [16, 8] in 16-bit T, which the warp holds as mma.m16n8k16 has them.
template <class T>
__device__ __forceinline__ void mma(float (&accumulators)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define TOKENYARD_MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), \
                 "+f"(accumulators[3])                                                \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    TOKENYARD_MMA("f16");
  } else {
    TOKENYARD_MMA("bf16");
  }
#undef TOKENYARD_MMA
}

/// This rounds two floats to a 16-bit type in one instruction.
template <class T>
__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

/// This is a * b + c on pairs of a 16-bit type, rounded once.
template <class T>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

/// This is the same value, which the compiler can no longer trace. It would otherwise compute every
/// case of a branch and select, or derive constants early and keep them all in scarce registers.
__device__ __forceinline__ float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

__device__ __forceinline__ int opaque(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// This repeats one half of a word. A 16-bit multiplication takes such an operand for free.
__device__ __forceinline__ uint32_t repeat_half(uint32_t word, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half == 0 ? halves[0] : halves[1]));
  return word;
}

/// Each nibble of `choices` picks one of the eight bytes, or with its top bit that byte's sign.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t choices) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choices));
  return low;
}

/// This is (value & mask) | bits. With two constants, the compiler would spend two instructions on
/// it.
__device__ __forceinline__ uint32_t masked_or(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

/// This takes the bits of `set` where the mask has them, and else those of `clear`.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t set, uint32_t clear) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(set) : "r"(clear), "r"(mask));
  return set;
}

/// This says whether halves_of_e4m3 is one instruction.
#if __CUDA_ARCH__ >= 890
constexpr bool kConvertsE4m3 = true;
#else
constexpr bool kConvertsE4m3 = false;
#endif

/// This converts the two bytes of one half of a word, which the instruction picks for free.
__device__ __forceinline__ uint32_t halves_of_e4m3(uint32_t codes, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(half == 0 ? halves[0] : halves[1], __NV_E4M3);
  return pair.x | uint32_t{pair.y} << 16;
}

/// This rounds two values to e4m3, to nearest even and saturating. NaN becomes 0x7f.
__device__ __forceinline__ uint32_t to_e4m3_pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace tokenyard::detail::cuda
