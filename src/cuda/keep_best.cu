// Dropping by priority. A block takes an expert. It finds the lowest key that is kept, a byte at a
// time from integer counts, and then seats the slots that stay in order.
#include "core/backend.h"
#include "cuda/block_scan.cuh"
#include "cuda/launch.cuh"
#include "cuda/scalars.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

using Scan = BlockScan<kKeepThreads>;
constexpr int kDigits = 256;

__device__ uint64_t key_of_slot(const KeepJob& job, int32_t slot) {
  const auto k = static_cast<int32_t>(job.priorities.cols);
  return job.key(float_at(job.priorities, slot / k, slot % k));
}

/// Slots with keys above `lowest` stay, and the first `ties` with that very key.
struct Cut {
  uint64_t lowest;
  int32_t ties;
};

__device__ Cut find_cut(const KeepJob& job, const int32_t* queue, int32_t asked,
                        Scan::Storage& storage) {
  __shared__ int32_t counts[kDigits];
  __shared__ Cut found;
  const int thread = static_cast<int>(threadIdx.x);
  const int digit = kDigits - 1 - thread;
  if (job.plan.capacity == 0) return {~uint64_t{0}, 0};
  Cut cut{0, job.plan.capacity};
  for (int shift = 56; asked > job.plan.capacity && shift >= job.lowest_bit(); shift -= 8) {
    if (digit >= 0) counts[digit] = 0;
    __syncthreads();
    for (int64_t i = thread; i < asked; i += kKeepThreads) {
      const uint64_t prefix = (key_of_slot(job, queue[i]) ^ cut.lowest) >> shift;
      if (prefix < kDigits) atomicAdd(&counts[prefix], 1);
    }
    __syncthreads();
    const int32_t own = digit >= 0 ? counts[digit] : 0;
    const auto above = static_cast<int32_t>(Scan::run(storage, own, 0).before);
    if (above < cut.ties && cut.ties <= above + own)
      found = {cut.lowest | static_cast<uint64_t>(digit) << shift, cut.ties - above};
    __syncthreads();
    cut = found;
  }
  return cut;
}

__global__ void __launch_bounds__(kKeepThreads) keep_kernel(KeepJob job) {
  __shared__ Scan::Storage storage;
  const PlanJob& plan = job.plan;
  const auto expert = static_cast<int32_t>(blockIdx.x);
  await_inputs();
  const int32_t* queue = job.queue + job.starts[expert];
  const int32_t asked = job.starts[expert + 1] - job.starts[expert];
  const int32_t offset = expert * plan.segment_size(asked);
  const Cut cut = find_cut(job, queue, asked, storage);

  if (threadIdx.x == 0) plan.record_expert(expert, offset, asked);
  for (int64_t row = int64_t{plan.kept(asked)} + threadIdx.x; row < plan.segment_size(asked);
       row += kKeepThreads)
    plan.sources[offset + row] = -1;
  int32_t higher = 0;
  int32_t tied = 0;
  for (int64_t first = 0; first < asked; first += kKeepThreads) {
    const int32_t slot = first + threadIdx.x < asked ? queue[first + threadIdx.x] : -1;
    const uint64_t key = slot >= 0 ? key_of_slot(job, slot) : 0;
    // One scan counts both: higher keys in the upper half, and ties in the lower.
    const uint32_t flags = slot < 0 || key < cut.lowest ? 0 : key > cut.lowest ? 1U << 16 : 1;
    const Scan::Sums sums = Scan::run(storage, flags, 0);
    const int32_t earlier_ties = tied + static_cast<int32_t>(sums.before & 0xffff);
    const bool stays = flags > 1 || (flags == 1 && earlier_ties < cut.ties);
    const int32_t rank =
        higher + static_cast<int32_t>(sums.before >> 16) + lesser(earlier_ties, cut.ties);
    if (slot >= 0) plan.seat(slot, offset, stays ? rank : plan.capacity);
    higher += static_cast<int32_t>(sums.total >> 16);
    tied += static_cast<int32_t>(sums.total & 0xffff);
    __syncthreads();
  }
}

}  // namespace
}  // namespace cuda

void backend::keep_best(const Cuda& device, const KeepJob& job) {
  cuda::launch<cuda::keep_kernel>(device, job.plan.experts.limit, cuda::kKeepThreads, job);
}

}  // namespace tokenyard::detail
