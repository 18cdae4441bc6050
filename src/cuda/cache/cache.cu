// One block finds a call's misses and their victims, and a second kernel copies them.
#include "core/backend.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/tuning.h"
#include "cuda/ptx/intrinsics.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;
/// These keep a megabyte in flight, which fills the link. More would slow the calls that hit.
constexpr int kFetchBlocks = 64;
constexpr int kVectorsAtOnce = 4;

struct OneBlock {
  int32_t* counters;
  uint64_t* of_warps;

  template <class Body>
  __device__ static void for_each(int32_t count, Body body) {
    for (auto i = static_cast<int32_t>(threadIdx.x); i < count; i += kThreads) body(i);
  }
  __device__ static void sync() { __syncthreads(); }
  __device__ static int32_t add(int32_t& word) { return atomicAdd(&word, 1); }
  __device__ static void raise(int32_t& word, int32_t value) { atomicMax(&word, value); }

  [[nodiscard]] __device__ uint64_t least(uint64_t value) const {
    const auto high = static_cast<uint32_t>(value >> 32);
    const uint32_t least_high = warp_min(high);
    const uint32_t low = warp_min(high == least_high ? static_cast<uint32_t>(value) : ~0U);
    __syncthreads();
    if (threadIdx.x % kWarp == 0) of_warps[threadIdx.x / kWarp] = uint64_t{least_high} << 32 | low;
    __syncthreads();
    for (int i = 0; i < kThreads / kWarp; ++i) value = lesser(value, of_warps[i]);
    return value;
  }
};

__global__ void __launch_bounds__(kThreads) place_kernel(PlaceJob job) {
  __shared__ int32_t counters[2];
  __shared__ uint64_t of_warps[kThreads / kWarp];
  if (threadIdx.x < 2) counters[threadIdx.x] = 0;
  __syncthreads();
  await_inputs();
  OneBlock team{counters, of_warps};
  job.run(team);
}

/// This gives the vector at `offset` of the entry that a move fills.
__device__ __forceinline__ uint4 load_vector(const FetchJob& job, const Move& move,
                                             int64_t offset) {
  Part part = job.parts[0];
#pragma unroll
  for (int i = 1; i < kMostParts; ++i)
    if (job.parts[i].bytes > 0 && job.parts[i].offset <= offset) part = job.parts[i];
  const int64_t left = part.offset + part.bytes - offset;
  if (left <= 0) return {};
  const std::byte* from = job.source(move, part) + (offset - part.offset);
  if (left >= kVectorBytes && reinterpret_cast<uintptr_t>(from) % kVectorBytes == 0)
    return *reinterpret_cast<const uint4*>(from);
  uint32_t words[4] = {};
#pragma unroll
  for (int i = 0; i < kVectorBytes; ++i)
    if (i < left) words[i / 4] |= static_cast<uint32_t>(from[i]) << i % 4 * 8;
  return {words[0], words[1], words[2], words[3]};
}

/// Blocks take pieces of entries in turn, so that the host is read in order.
__global__ void __launch_bounds__(kThreads) fetch_kernel(FetchJob job, uint32_t pieces_of_entry) {
  await_inputs();
  const int64_t pieces = int64_t{job.state->num_moves} * pieces_of_entry;
  for (int64_t piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
    const Move move = job.moves[piece / pieces_of_entry];
    const auto offset = [&](int i) {
      return ((piece % pieces_of_entry * kVectorsAtOnce + i) * kThreads + threadIdx.x) *
             kVectorBytes;
    };
    uint4 vectors[kVectorsAtOnce];
#pragma unroll
    for (int i = 0; i < kVectorsAtOnce; ++i) vectors[i] = load_vector(job, move, offset(i));
#pragma unroll
    for (int i = 0; i < kVectorsAtOnce; ++i) {
      if (offset(i) < job.used_bytes)
        *reinterpret_cast<uint4*>(job.in_entry(move.to, {}) + offset(i)) = vectors[i];
    }
  }
}

}  // namespace
}  // namespace cuda

void backend::place(const Cuda& device, const PlaceJob& job) {
  cuda::launch<cuda::place_kernel>(device, 1, cuda::kThreads, job);
}

void backend::fetch(const Cuda& device, const FetchJob& job) {
  using namespace cuda;
  const int64_t pieces = ceil_div(job.used_bytes, kVectorsAtOnce * kThreads * kVectorBytes);
  launch<fetch_kernel>(device, lesser<int64_t>(kFetchBlocks, 8 * pieces), kThreads, job,
                       static_cast<uint32_t>(pieces));
}

}  // namespace tokenyard::detail
