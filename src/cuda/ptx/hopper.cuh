// Hopper's barriers, copy engine and warpgroup products. Only sm_90a has all of them, and the
// emulator has no twin of this file.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/tensor_cores.cuh"

namespace tokenyard::detail::cuda {

/// An mbarrier: it completes a phase when enough threads have arrived and all expected bytes
/// landed.
struct Barrier {
  SharedAddress address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  __device__ __forceinline__ void arrive(int count = 1) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(count)
                 : "memory");
  }

  __device__ __forceinline__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }

  /// At the same barrier in a block of this cluster.
  __device__ __forceinline__ void arrive_in(int block) const {
    asm volatile(
        "{.reg .b32 there;\n\tmapa.shared::cluster.u32 there, %0, %1;\n\t"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(block)
        : "memory");
  }

  /// Stores a word in a block of this cluster, and counts it as bytes at the same barrier there.
  __device__ __forceinline__ void deliver(SharedAddress to, uint32_t word, int block) const {
    asm volatile(
        "{.reg .b32 place, barrier;\n\tmapa.shared::cluster.u32 place, %0, %3;\n\t"
        "mapa.shared::cluster.u32 barrier, %2, %3;\n\t"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [place], %1, [barrier];}" ::
            "r"(to),
        "r"(word), "r"(address), "r"(block)
        : "memory");
  }

  /// Arrives once this thread's copy_asyncs so far have landed.
  __device__ __forceinline__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  /// Test builds store to address 0 after some seconds, so that a fault is a failure and not a
  /// hang. With a trap, ptxas would give no warpgroup its extra registers.
  __device__ __forceinline__ void wait(uint32_t parity) const {
#ifdef TOKENYARD_BOUNDED_WAITS
    for (uint32_t tries = 0; !has_passed(parity); ++tries) {
      if (tries > 1 << 12) __nanosleep(1000);
      if (tries > 1 << 22) asm volatile("st.global.u32 [%0], 0;" ::"l"(uint64_t{0}));
    }
#else
    while (!has_passed(parity)) {
    }
#endif
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool has_passed(uint32_t parity) const {
    uint32_t passed;
    asm volatile(
        "{.reg .pred p;\n\tmbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;\n\t"
        "selp.u32 %0, 1, 0, p;}"
        : "=r"(passed)
        : "r"(address), "r"(parity)
        : "memory");
    return passed != 0;
  }
};

/// Makes initialised barriers visible to the cluster, and waits for all its threads.
__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n\tbarrier.cluster.arrive.relaxed;\n\t"
      "barrier.cluster.wait;" ::
          : "memory");
}

__device__ __forceinline__ void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

/// For the two warpgroups that multiply.
__device__ __forceinline__ void sync_multipliers() {
  asm volatile("bar.sync 3, 256;" ::: "memory");
}

/// True in one lane. The whole warp must call it.
__device__ __forceinline__ bool elect() {
  uint32_t is_elected;
  asm volatile("{.reg .pred p;\n\telect.sync _|p, 0xffffffff;\n\tselp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected != 0;
}

/// Adds to a counter in global memory, after all writes that this thread has seen.
__device__ __forceinline__ void publish(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

/// Waits until that much has been published.
__device__ __forceinline__ void await_published(const uint32_t* counter, uint32_t amount) {
  for (uint32_t seen = 0; seen < amount;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

/// 0 if not `wanted`. A branch round the load would cost registers.
__device__ __forceinline__ int32_t load_shared_if(bool wanted, SharedAddress address) {
  int32_t value = 0;
  asm volatile("{.reg .pred p;\n\tsetp.ne.b32 p, %2, 0;\n\t@p ld.shared.b32 %0, [%1];}"
               : "+r"(value)
               : "r"(address), "r"(int{wanted})
               : "memory");
  return value;
}

/// Orders ordinary accesses to shared memory before the copy engine's and the tensor cores'.
__device__ __forceinline__ void fence_for_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Where a box starts in a tensor map of three dimensions.
struct Corner {
  int32_t col;
  int32_t row;
  int32_t part;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
__device__ __forceinline__ void load_box(SharedAddress to, const CUtensorMap& map, Corner at,
                                         Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.part), "r"(barrier.address)
      : "memory");
}

/// The same, to both blocks of a cluster of two.
__device__ __forceinline__ void load_box_for_pair(SharedAddress to, const CUtensorMap& map,
                                                  Corner at, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.part), "r"(barrier.address), "h"(uint16_t{3})
      : "memory");
}

/// What lies outside the tensor is left out. With kIsFinal, L2 writes the box back first.
template <bool kIsFinal = false>
__device__ __forceinline__ void store_box(const CUtensorMap& map, Corner at, SharedAddress from) {
  if constexpr (kIsFinal) {
    asm volatile(
        "{.reg .b64 policy;\n\tcreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n\t"
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
        "[%0, {%1, %2, %3}], [%4], policy;}" ::"l"(&map),
        "r"(at.col), "r"(at.row), "r"(at.part), "r"(from)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &map),
        "r"(at.col), "r"(at.row), "r"(at.part), "r"(from)
        : "memory");
  }
}

__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/// Waits until all but this thread's last kPending groups of stores have read their boxes.
template <int kPending>
__device__ __forceinline__ void await_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

/// The inverse of load_matrices.
template <bool kTransposes>
__device__ __forceinline__ void store_matrices(SharedAddress row, uint4 words) {
  if constexpr (kTransposes) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
                 "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
                 : "memory");
  }
}

/// Hands registers from one warpgroup to another. All warps of a group must call it.
template <int kRegisters, bool kMore>
__device__ __forceinline__ void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

/// A warpgroup's 64 x 256 sums. A warp has 16 rows, and of each eight columns a lane has four
/// values, as in mma.m16n8k16.
using WarpgroupSums = float[128];

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TOKENYARD_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define TOKENYARD_16(i) TOKENYARD_4(i), TOKENYARD_4(i + 4), TOKENYARD_4(i + 8), TOKENYARD_4(i + 12)
#define TOKENYARD_64(i) \
  TOKENYARD_16(i), TOKENYARD_16(i + 16), TOKENYARD_16(i + 32), TOKENYARD_16(i + 48)
#define TOKENYARD_TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
// NOLINTEND(bugprone-macro-parentheses)

/// Starts d = a [64, 16] times b [16, 256], plus d if `adds`. An operand is a descriptor of shared
/// memory, and is "across" if its depth runs down the rows there.
template <class T, bool kAcrossA, bool kAcrossB>
__device__ __forceinline__ void wgmma(WarpgroupSums& d, uint64_t a, uint64_t b, bool adds) {
  // clang-format off
#define TOKENYARD_WGMMA(type)                                                                   \
  asm volatile(                                                                                 \
      "{.reg .pred p;\n\tsetp.ne.b32 p, %130, 0;\n\t"                                           \
      "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {"                         \
      TOKENYARD_TEN() TOKENYARD_TEN(1) TOKENYARD_TEN(2) TOKENYARD_TEN(3) TOKENYARD_TEN(4)       \
      TOKENYARD_TEN(5) TOKENYARD_TEN(6) TOKENYARD_TEN(7) TOKENYARD_TEN(8) TOKENYARD_TEN(9)      \
      TOKENYARD_TEN(10) TOKENYARD_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, "          \
      "%128, %129, p, 1, 1, %131, %132;}"                                                       \
      : TOKENYARD_64(0), TOKENYARD_64(64)                                                       \
      : "l"(a), "l"(b), "r"(int{adds}), "n"(int{kAcrossA}), "n"(int{kAcrossB}))
  // clang-format on
  if constexpr (std::is_same_v<T, Half>) {
    TOKENYARD_WGMMA("f16");
  } else {
    TOKENYARD_WGMMA("bf16");
  }
#undef TOKENYARD_WGMMA
}

/// Starts d += a [64, 16] times b [16, kColumns], where a warp holds its 16 rows of a as
/// mma.m16n8k16 has them. It uses only as much of d as that needs.
template <class T, int kColumns>
__device__ __forceinline__ void wgmma(float (&d)[32], uint4 a, uint64_t b) {
  // clang-format off
#define TOKENYARD_WGMMA(shape, type, sums, operands, ...)                                       \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type " {" sums "}, "      \
               operands ", 1, 1, 1, 0;"                                                         \
               : __VA_ARGS__                                                                    \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define TOKENYARD_SHAPES(type)                                                                  \
  if constexpr (kColumns == 16) {                                                               \
    TOKENYARD_WGMMA("m64n16k16", type, "%0,%1,%2,%3,%4,%5,%6,%7", "{%8,%9,%10,%11}, %12",       \
                    TOKENYARD_4(0), TOKENYARD_4(4));                                            \
  } else if constexpr (kColumns == 32) {                                                        \
    TOKENYARD_WGMMA("m64n32k16", type, TOKENYARD_TEN() "%10,%11,%12,%13,%14,%15",               \
                    "{%16,%17,%18,%19}, %20", TOKENYARD_16(0));                                 \
  } else {                                                                                      \
    static_assert(kColumns == 64);                                                              \
    TOKENYARD_WGMMA("m64n64k16", type, TOKENYARD_TEN() TOKENYARD_TEN(1) TOKENYARD_TEN(2)        \
                    "%30,%31", "{%32,%33,%34,%35}, %36", TOKENYARD_16(0), TOKENYARD_16(16));    \
  }
  // clang-format on
  if constexpr (std::is_same_v<T, Half>) {
    TOKENYARD_SHAPES("f16")
  } else {
    TOKENYARD_SHAPES("bf16")
  }
#undef TOKENYARD_SHAPES
#undef TOKENYARD_WGMMA
}

/// Eight rows are 1,024 bytes apart, in the 128-byte swizzle. Where the depth runs down the rows,
/// so are eight of it, and the next 64 lines are `kLineBytes` away.
template <int kLineBytes>
__device__ __forceinline__ uint64_t descriptor(SharedAddress address, uint32_t offset = 0) {
  constexpr uint64_t kSwizzle = uint64_t{1} << 62;
  const uint32_t low = ((address & 0x3ffff) >> 4 | kLineBytes >> 4 << 16) + (offset >> 4);
  return low | uint64_t{1024 >> 4} << 32 | kSwizzle;
}

/// Comes before a group of wgmmas.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Closes the group, and waits for the one before it.
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ __forceinline__ void await_products(WarpgroupSums& d) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : TOKENYARD_64(0), TOKENYARD_64(64)::"memory");
}

__device__ __forceinline__ void await_products(float (&d)[32]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : TOKENYARD_16(0), TOKENYARD_16(16)::"memory");
}

/// The same value, which the compiler can no longer trace. It keeps a branch a branch, where the
/// compiler would otherwise compute every case and select.
__device__ __forceinline__ float opaque(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

__device__ __forceinline__ int32_t opaque(int32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

#undef TOKENYARD_TEN
#undef TOKENYARD_64
#undef TOKENYARD_16
#undef TOKENYARD_4

}  // namespace tokenyard::detail::cuda
