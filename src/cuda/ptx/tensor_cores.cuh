// These feed the tensor cores from Ampere on. tests/cpp/emulator has a host twin of this file.
#pragma once

#include <cstdint>

#include "cuda/ptx/intrinsics.cuh"

namespace tokenyard::detail::cuda {

/// This is a place in shared memory. Instructions take these in 32 bits.
using SharedAddress = uint32_t;

__device__ __forceinline__ SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

/// This starts to copy 16 aligned bytes, or to write zeros without reading if not `is_real`.
__device__ __forceinline__ void copy_async(SharedAddress to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
}

/// This is `rows` times `stride` bytes on, in one instruction. ptxas would split a mad.wide in a
/// loop.
template <class T>
__device__ __forceinline__ const T* rows_on(const T* base, int32_t rows, int32_t stride) {
  const T* address;
  asm("{.reg .b32 low, high;\n\tmov.b64 {low, high}, %3;\n\tmad.lo.cc.s32 low, %1, %2, low;\n\t"
      "madc.hi.s32 high, %1, %2, high;\n\tmov.b64 %0, {low, high};}"
      : "=l"(address)
      : "r"(rows), "r"(stride), "l"(base));
  return address;
}

/// This closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// This waits for all but the last kPending groups.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// This loads four 8 x 8 matrices of 16-bit values. Lane 8 * i + r gives the address of row r of
/// the i-th. A lane gets two values of row lane / 4 of each, or with kTransposes of that column.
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

/// This adds a [16, 8] times b [8, 8], which the warp holds as mma.m16n8k8 has them.
__device__ __forceinline__ void mma_tf32(float (&accumulators)[4], uint4 a, uint32_t b0,
                                         uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

}  // namespace tokenyard::detail::cuda
