// These wrap wgmma, the asynchronous matrix product of a warpgroup. Only sm_90a has it.
#pragma once

#include <type_traits>

#include "cuda/ptx/hopper.cuh"

namespace tokenyard::detail::cuda {

// The macros Dn name the first n operands, and the macros Fn bind them to accumulators.
// NOLINTBEGIN(bugprone-macro-parentheses)
// clang-format off
#define TOKENYARD_D8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TOKENYARD_D16 TOKENYARD_D8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TOKENYARD_D24 TOKENYARD_D16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define TOKENYARD_D32 TOKENYARD_D24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define TOKENYARD_D40 TOKENYARD_D32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define TOKENYARD_D48 TOKENYARD_D40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define TOKENYARD_D56 TOKENYARD_D48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define TOKENYARD_D64 TOKENYARD_D56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define TOKENYARD_D72 TOKENYARD_D64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define TOKENYARD_D80 TOKENYARD_D72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define TOKENYARD_D88 TOKENYARD_D80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define TOKENYARD_D96 TOKENYARD_D88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define TOKENYARD_D104 TOKENYARD_D96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define TOKENYARD_D112 TOKENYARD_D104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define TOKENYARD_D120 TOKENYARD_D112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define TOKENYARD_D128 TOKENYARD_D120 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define TOKENYARD_F8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                        "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define TOKENYARD_F32(i) TOKENYARD_F8(i), TOKENYARD_F8(i + 8), TOKENYARD_F8(i + 16), TOKENYARD_F8(i + 24)
#define TOKENYARD_F64(i) TOKENYARD_F32(i), TOKENYARD_F32(i + 32)
#define TOKENYARD_WGMMA(n, type, accumulators) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" accumulators "}, "

/// This starts d = a [64, 16] times b [16, 256], plus d if `adds`. Both operands are matrix
/// descriptors. A warp has 16 rows of d, and a lane has four values of each eight columns.
template <class T, bool kMnMajorA, bool kMnMajorB>
__device__ __forceinline__ void wgmma(float (&d)[128], uint64_t a, uint64_t b, bool adds) {
#define TOKENYARD_FROM_SHARED(type)                                                   \
  asm volatile("{.reg .pred p;\n\tsetp.ne.b32 p, %130, 0;\n\t"                        \
               TOKENYARD_WGMMA(256, type, TOKENYARD_D128) "%128, %129, p, 1, 1, %131, %132;}" \
               : TOKENYARD_F64(0), TOKENYARD_F64(64)                                  \
               : "l"(a), "l"(b), "r"(int{adds}), "n"(int{kMnMajorA}), "n"(int{kMnMajorB}))
  if constexpr (std::is_same_v<T, Half>) {
    TOKENYARD_FROM_SHARED("f16");
  } else {
    TOKENYARD_FROM_SHARED("bf16");
  }
#undef TOKENYARD_FROM_SHARED
}

/// This starts d += a [64, 16] times b [16, kWidth], and uses the first kWidth / 2 of d. A warp
/// holds its 16 rows of a in registers, as mma.m16n8k16 has them.
template <class T, int kWidth>
__device__ __forceinline__ void wgmma(float (&d)[64], uint4 a, uint64_t b) {
  static_assert(kWidth % 16 == 0 && kWidth <= 128);
#define TOKENYARD_WIDTH(n, type, accumulators)                                          \
  if constexpr (kWidth == n)                                                            \
    asm volatile(TOKENYARD_WGMMA(n, type, accumulators) "{%64,%65,%66,%67}, %68, 1, 1, 1, 0;" \
                 : TOKENYARD_F64(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
#define TOKENYARD_WIDTHS(type)                                                          \
  TOKENYARD_WIDTH(16, type, TOKENYARD_D8) TOKENYARD_WIDTH(32, type, TOKENYARD_D16)      \
  TOKENYARD_WIDTH(48, type, TOKENYARD_D24) TOKENYARD_WIDTH(64, type, TOKENYARD_D32)     \
  TOKENYARD_WIDTH(80, type, TOKENYARD_D40) TOKENYARD_WIDTH(96, type, TOKENYARD_D48)     \
  TOKENYARD_WIDTH(112, type, TOKENYARD_D56) TOKENYARD_WIDTH(128, type, TOKENYARD_D64)
  if constexpr (std::is_same_v<T, Half>) {
    TOKENYARD_WIDTHS("f16")
  } else {
    TOKENYARD_WIDTHS("bf16")
  }
#undef TOKENYARD_WIDTHS
#undef TOKENYARD_WIDTH
}

#define TOKENYARD_WGMMA_E4M3(n, accumulators) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" accumulators "}, "

/// This starts d = a [64, 32] times b [32, 128] in e4m3, plus d if kAdds. Both are K-major.
template <bool kAdds>
__device__ __forceinline__ void wgmma_e4m3(float (&d)[64], uint64_t a, uint64_t b) {
  asm volatile(TOKENYARD_WGMMA_E4M3(128, TOKENYARD_D64) "%64, %65, %66, 1, 1;"
               : TOKENYARD_F64(0) : "l"(a), "l"(b), "n"(int{kAdds}));
}

/// This does so for b [32, kWidth], with a in registers as mma.m16n8k32 has it.
template <bool kAdds, int kWidth>
__device__ __forceinline__ void wgmma_e4m3(float (&d)[64], uint4 a, uint64_t b) {
  static_assert(kWidth == 32 || kWidth == 64);
#define TOKENYARD_WIDTH(n, accumulators)                                               \
  if constexpr (kWidth == n)                                                           \
    asm volatile(TOKENYARD_WGMMA_E4M3(n, accumulators) "{%64,%65,%66,%67}, %68, %69, 1, 1;" \
                 : TOKENYARD_F64(0)                                                    \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{kAdds}));
  TOKENYARD_WIDTH(32, TOKENYARD_D16) TOKENYARD_WIDTH(64, TOKENYARD_D32)
#undef TOKENYARD_WIDTH
}
// clang-format on
// NOLINTEND(bugprone-macro-parentheses)

/// This describes a matrix in the 128-byte swizzle, where eight rows take 1,024 bytes. In an
/// MN-major matrix, the next 64 columns lie `kBoxBytes` away.
template <int kBoxBytes>
__device__ __forceinline__ uint64_t matrix_descriptor(SharedAddress address, uint32_t offset = 0) {
  constexpr uint64_t kSwizzle = uint64_t{1} << 62;
  const uint32_t low = ((address & 0x3ffff) >> 4 | kBoxBytes >> 4 << 16) + (offset >> 4);
  return low | uint64_t{1024 >> 4} << 32 | kSwizzle;
}

/// This must come before a group of wgmmas.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// This closes the group.
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// This waits for all groups but the last.
__device__ __forceinline__ void wgmma_wait_for_previous() {
  asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

/// These wait for all groups.
__device__ __forceinline__ void wgmma_wait(float (&d)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : TOKENYARD_F64(0), TOKENYARD_F64(64)::"memory");
}

__device__ __forceinline__ void wgmma_wait(float (&d)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : TOKENYARD_F64(0)::"memory");
}

__device__ __forceinline__ void wgmma_wait(float (&both)[2][64]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (auto& d : both) asm volatile("" : TOKENYARD_F64(0)::"memory");
}

/// With a plain multiplication between two wgmmas, nvcc 12.4 would copy the accumulators.
__device__ __forceinline__ void scale_in_place(float& accumulator, float factor) {
  asm volatile("mul.f32 %0, %0, %1;" : "+f"(accumulator) : "f"(factor));
}

/// This keeps the compiler from computing a register operand after its group's fence.
__device__ __forceinline__ void pin(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

}  // namespace tokenyard::detail::cuda
