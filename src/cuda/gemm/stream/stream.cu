// decode's matrix products, without a plan. A block takes a tile of outputs for a group of slots
// with one expert. Its warps split the depth, and their sums are added in a fixed order.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/stream/warp_sums.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kGroupingThreads = 512;

/// One block lists the groups, in any order, and marks the spare entries. Every eighth slot of an
/// expert leads one. `job.rows` holds the slots' experts meanwhile.
__global__ void __launch_bounds__(kGroupingThreads) group_kernel(StreamJob job) {
  __shared__ int32_t count;
  const auto for_own = [](int32_t begin, int32_t end, auto visit) {
    for (int64_t i = int64_t{begin} + threadIdx.x; i < end; i += kGroupingThreads)
      visit(static_cast<int32_t>(i));
    __syncthreads();
  };
  if (threadIdx.x == 0) count = 0;
  await_inputs();
  for_own(0, job.num_slots(), [&](int32_t slot) { job.rows[slot] = job.expert(slot); });
  for_own(0, job.num_slots(), [&](int32_t slot) {
    const int32_t expert = job.rows[slot];
    int earlier = 0;
#pragma unroll 16
    for (int32_t other = 0; other < slot; ++other) earlier += job.rows[other] == expert ? 1 : 0;
    if (expert < 0 || earlier % kGroupSlots != 0) return;
    Group& group = job.groups[atomicAdd(&count, 1)];
    group = {expert, {-1, -1, -1, -1, -1, -1, -1, -1}};
    int size = 0;
    for (int64_t first = slot; first < job.num_slots(); first += kWarp) {
      uint32_t joining = 0;
#pragma unroll
      for (int i = 0; i < kWarp; ++i)
        joining |= first + i < job.num_slots() && job.rows[first + i] == expert ? 1U << i : 0;
      for (; joining != 0 && size < kGroupSlots; joining &= joining - 1)
        group.slots[size++] = static_cast<int32_t>(first) + __ffs(static_cast<int>(joining)) - 1;
    }
  });
  for_own(count, job.most_groups(), [&](int32_t spare) { job.groups[spare].expert = -1; });
  for_own(0, job.num_slots(),
          [&](int32_t slot) { job.rows[slot] = job.rows[slot] < 0 ? -1 : slot; });
}

/// With at most 32 slots, one warp finds the group that `slot` leads faster than a launch would.
__device__ void find_group(const StreamJob& job, int32_t slot, Group& group) {
  const int lane = static_cast<int>(threadIdx.x);
  const int32_t own = lane < job.num_slots() ? job.expert(lane) : -1;
  const int32_t expert = shuffle(own, slot);
  const uint32_t same = ballot(own == expert);
  const int earlier = __popc(same & ((1U << slot) - 1));
  const int place = __popc(same & ((1U << lane) - 1)) - earlier;
  if (lane < kGroupSlots) group.slots[lane] = -1;
  __syncwarp();
  if (own == expert && lane >= slot && place < kGroupSlots) group.slots[place] = lane;
  if (lane == 0) group.expert = earlier % kGroupSlots == 0 ? expert : -1;
  if (job.is_first && blockIdx.x == 0 && lane < job.num_slots())
    job.rows[lane] = own < 0 ? -1 : lane;
}

TOKENYARD_INLINE bool lists_groups(const StreamJob& job) { return job.num_slots() > kWarp; }

template <class T, class WarpSums>
__global__ void __launch_bounds__(kStreamThreads, kStreamBlocksPerSm)
    stream_kernel(StreamJob job, uint32_t tiles) {
  __shared__ Group group;
  __shared__ float weights[kGroupSlots];
  __shared__ float sums[kStreamWarps][kGroupSlots][WarpSums::kOutputs];
  const auto index = static_cast<int32_t>(blockIdx.x / tiles);
  const OutputRun tile(job, WarpSums::kOutputs, blockIdx.x % tiles);
  // The second product is launched only once the first has waited, so its groups and weights are
  // ready. It waits for its inputs when its first weights are on their way.
  if (job.is_first) await_inputs();
  if (lists_groups(job)) {
    if (threadIdx.x == 0) group = job.groups[index];
  } else if (threadIdx.x < kWarp) {
    find_group(job, index, group);
  }
  __syncthreads();
  if (group.expert < 0) return await_inputs();

  PendingFloat weight;
  const bool has_weight =
      !job.is_first && threadIdx.x < kGroupSlots && group.slots[threadIdx.x] >= 0;
  if (has_weight) {
    const auto k = static_cast<int32_t>(job.ids.cols);
    weight.load(job.weights, group.slots[threadIdx.x] / k, group.slots[threadIdx.x] % k);
  }
  const Operands<T> in{job, tile, row_of<T>(job.linear.of(group.expert), 0), group.slots};
  WarpSums::run(in, sums[in.warp]);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  await_inputs();  // a warp may have had no share of the depth
  __syncthreads();

  const FormulasFor<T> formulas(job.activation);
  for (int i = static_cast<int>(threadIdx.x); i < kGroupSlots * tile.width; i += kStreamThreads) {
    const int member = i / tile.width;
    const int col = i % tile.width;
    if (group.slots[member] < 0 || tile.first + col >= job.out.cols) continue;
    const auto total = [&](int place) {
      float sum = job.linear.bias.data != nullptr
                      ? widen(row_of<T>(job.linear.bias, group.expert)[tile.output(place)])
                      : 0;
#pragma unroll
      for (const auto& of_warp : sums) sum += of_warp[member][place];
      return sum;
    };
    float result = total(tile.gate_place(col));
    if (job.is_first) {
      const float up = total(tile.up_place(col));
      formulas.visit_kind([&](auto kind) { result = formulas.forward(kind, result, up); });
    } else {
      result *= weights[member];
    }
    row_of<T>(job.out, group.slots[member])[tile.first + col] = narrow<T>(result);
  }
}

template <class T, class WarpSums>
void launch_stream(const Cuda& device, const StreamJob& job) {
  const int64_t tiles = OutputRun::count(job, WarpSums::kOutputs);
  launch<stream_kernel<T, WarpSums>>(
      device, (lists_groups(job) ? job.most_groups() : job.num_slots()) * tiles, kStreamThreads,
      job, static_cast<uint32_t>(tiles));
}

}  // namespace
}  // namespace cuda

void backend::stream(const Cuda& device, const StreamJob& job) {
  using namespace cuda;
  if (job.is_first && lists_groups(job)) launch<group_kernel>(device, 1, kGroupingThreads, job);
  visit_float(job.in.dtype, [&](auto type) {
    using T = decltype(type);
    const bool is_aligned = is_vectorised(job.in) && is_vectorised(job.linear.weight) &&
                            job.linear.expert_stride % kPerVector<T> == 0 &&
                            (!job.linear.transposed || job.out.cols % kPerVector<T> == 0);
    if constexpr (sizeof(T) == 2) {
      if (is_aligned && job.linear.transposed)
        return launch_stream<T, ColumnMajorSums<T>>(device, job);
      if (is_aligned) return launch_stream<T, RowMajorSums<T>>(device, job);
    } else if constexpr (sizeof(T) == 4) {
      if (is_aligned && !job.linear.transposed)
        return launch_stream<T, PlainSums<T, true>>(device, job);
    }
    if constexpr (sizeof(T) <= 4) launch_stream<T, PlainSums<T, false>>(device, job);
  });
}

}  // namespace tokenyard::detail
