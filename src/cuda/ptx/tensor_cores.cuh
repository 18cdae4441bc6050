// What feeds the tensor cores from Ampere on. tests/cpp/emulator has a host twin of this file.
#pragma once

#include <cstdint>

#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// A place in shared memory. Instructions take these in 32 bits.
using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// Starts to copy 16 aligned bytes, or to write zeros without reading if not `is_real`.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
}

/// `rows` times `stride` bytes on. The compiler would spend five instructions on it.
template <class T>
__device__ __forceinline__ const T* rows_on(const T* base, int32_t rows, int32_t stride) {
  const T* address;
  asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(rows), "r"(stride), "l"(base));
  return address;
}

/// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Four 8 x 8 matrices of 16-bit values. Lane 8 * i + r gives the address of row r of the i-th. A
/// lane gets two values of row lane / 4 of each, or with kTransposes of that column.
template <bool kTransposes>
__device__ __forceinline__ uint4 load_matrices(SharedAddress row) {
  uint4 words;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "r"(row)
                 : "memory");
  }
  return words;
}

__device__ __forceinline__ uint32_t to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

/// sums += a [16, 8] times b [8, 8], held across the warp as mma.m16n8k8 has them.
__device__ __forceinline__ void mma_tf32(float (&accumulators)[4], uint4 a, uint32_t b0,
                                         uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

}  // namespace tokenyard::detail::cuda
