// These wrap Hopper's mbarriers and TMA. Only sm_90a has all of them, and the emulator has no twin
// of this file.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/ptx/tensor_cores.cuh"

namespace tokenyard::detail::cuda {

/// An mbarrier completes a phase when enough threads have arrived and all expected bytes have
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

  /// This arrives at the same barrier in a block of this cluster.
  __device__ __forceinline__ void arrive_in(int block) const {
    asm volatile(
        "{.reg .b32 there;\n\tmapa.shared::cluster.u32 there, %0, %1;\n\t"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(block)
        : "memory");
  }

  /// This stores a word in a block of this cluster, and counts it as bytes at the same barrier
  /// there.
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

/// This makes initialised barriers visible to the cluster, and waits for all its threads.
__device__ __forceinline__ void sync_cluster() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n\tbarrier.cluster.arrive.relaxed;\n\t"
      "barrier.cluster.wait;" ::
          : "memory");
}

/// This waits for `threads` threads at a named barrier. Barrier 0 belongs to __syncthreads().
__device__ __forceinline__ void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/// This waits likewise, and says whether all those threads voted true.
__device__ __forceinline__ bool all_threads(int barrier, int threads, bool vote) {
  uint32_t all;
  asm volatile(
      "{.reg .pred p;\n\tsetp.ne.b32 p, %3, 0;\n\tbar.red.and.pred p, %1, %2, p;\n\t"
      "selp.u32 %0, 1, 0, p;}"
      : "=r"(all)
      : "r"(barrier), "r"(threads), "r"(int{vote})
      : "memory");
  return all != 0;
}

/// This is true in one lane. The whole warp must call it.
__device__ __forceinline__ bool elect() {
  uint32_t is_elected;
  asm volatile("{.reg .pred p;\n\telect.sync _|p, 0xffffffff;\n\tselp.u32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected != 0;
}

/// This adds to a counter in global memory, after all writes that this thread has seen.
__device__ __forceinline__ void publish(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

/// This waits until that much has been published.
__device__ __forceinline__ void await_published(const uint32_t* counter, uint32_t amount) {
  for (uint32_t seen = 0; seen < amount;)
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
}

/// This gives 0 if not `wanted`. A branch round the load would cost registers.
__device__ __forceinline__ int32_t load_shared_if(bool wanted, SharedAddress address) {
  int32_t value = 0;
  asm volatile("{.reg .pred p;\n\tsetp.ne.b32 p, %2, 0;\n\t@p ld.shared.b32 %0, [%1];}"
               : "+r"(value)
               : "r"(address), "r"(int{wanted})
               : "memory");
  return value;
}

/// This is `copy_async` for one word, which L1 may keep.
__device__ __forceinline__ void copy_word_async(SharedAddress to, const void* from, bool is_real) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 4 : 0)
               : "memory");
}

/// Each half gets the larger magnitude of two 16-bit values, or NaN. Its sign means nothing.
template <class T>
__device__ __forceinline__ uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

/// This orders ordinary accesses to shared memory before those of TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// Where a box starts in a tensor map of three dimensions.
struct Coordinates {
  int32_t col;
  int32_t row;
  int32_t part;
};

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
__device__ __forceinline__ void load_box(SharedAddress to, const CUtensorMap& map, Coordinates at,
                                         Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.part), "r"(barrier.address)
      : "memory");
}

/// This loads the same, to both blocks of a cluster of two.
__device__ __forceinline__ void multicast_box(SharedAddress to, const CUtensorMap& map,
                                              Coordinates at, Barrier barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.col), "r"(at.row), "r"(at.part), "r"(barrier.address), "h"(uint16_t{3})
      : "memory");
}

/// What lies outside the tensor is left out. With kIsFinal, L2 writes the box back first.
template <bool kIsFinal = false>
__device__ __forceinline__ void store_box(const CUtensorMap& map, Coordinates at,
                                          SharedAddress from) {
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

/// This is the inverse of load_matrices.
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

/// This hands registers from one warpgroup to another. All warps of a warpgroup must call it.
template <int kRegisters, bool kMore>
__device__ __forceinline__ void set_registers() {
  if constexpr (kMore) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
  }
}

}  // namespace tokenyard::detail::cuda
