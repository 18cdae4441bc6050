// decode's matrix products, without a plan. A block takes a tile of outputs for a group of slots
// with one expert. Its warps split the depth, and their sums are added in a fixed order.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/gemm/stream/low_rank.cuh"
#include "cuda/gemm/stream/packed_sums.cuh"
#include "cuda/gemm/stream/warp_sums.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

template <class T, class WarpSums>
__global__ void __launch_bounds__(kStreamThreads, WarpSums::kBlocksPerSm)
    stream_kernel(StreamJob job, uint32_t tiles) {
  __shared__ Group group;
  __shared__ float weights[kGroupSlots];
  __shared__ float sums[WarpSums::kShares][kGroupSlots][WarpSums::kOutputs];
  const auto index = static_cast<int32_t>(blockIdx.x / tiles);
  const OutputRun tile(job, WarpSums::kOutputs, blockIdx.x % tiles);
  // The second product is launched only once the first has waited, so its groups and weights are
  // ready. It waits for its inputs when its first weights are on their way.
  // A LoRA's kernel has waited before either product, to the same effect.
  if (job.is_first && !job.has_lora()) await_inputs();
  if (lists_groups(job)) {
    if (threadIdx.x == 0) group = job.groups[index];
  } else if (threadIdx.x < kWarp) {
    find_group(job, index, group);
  }
  __syncthreads();
  if (group.expert < 0) return await_inputs();

  if (job.has_lora() && threadIdx.x < WarpSums::kOutputs) {
    const int64_t output = greater<int64_t>(tile.output(static_cast<int>(threadIdx.x)), 0);
    prefetch_to_l2(address_of(elements_of(job.lora.b), 0, place_in(job.lora.b, group.expert, output, 0)));
  }
  PendingFloat weight;
  const bool has_weight =
      !job.is_first && threadIdx.x < kGroupSlots && group.slots[threadIdx.x] >= 0;
  if (has_weight) {
    const auto k = static_cast<int32_t>(job.ids.cols);
    weight.load(job.weights, group.slots[threadIdx.x] / k, group.slots[threadIdx.x] % k);
  }
  const Operands<T> in{job, tile, group.expert, row_of<T>(job.linear.of(group.expert), 0), group.slots};
  WarpSums::run(in, sums);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  await_inputs();  // a warp may have had no share of the depth
  __syncthreads();
  if (job.has_lora()) add_low_rank(job, group, tile, sums[0]);

  const FormulasFor<T> formulas(job.activation);
  for (int i = static_cast<int>(threadIdx.x); i < kGroupSlots * tile.width; i += kStreamThreads) {
    const int member = job.is_gated() ? i / (WarpSums::kOutputs / 2) : i / WarpSums::kOutputs;
    const int col = i - member * tile.width;
    if (group.slots[member] < 0) break;
    if (tile.first + col >= job.out.cols) continue;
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

/// A few slots make few blocks, which each need more in flight. With many, a short depth needs wide
/// tiles, to pay for a block's start and end.
template <class T, class Format>
void launch_packed(const Cuda& device, const StreamJob& job) {
  constexpr int kShortDepth = 1024;
  if (!lists_groups(job))
    return launch_stream<T, PackedSums<T, Format, 2, Format::kBits == 4 ? 3 : 2>>(device, job);
  if (job.in.cols <= kShortDepth) return launch_stream<T, PackedSums<T, Format, 4, 1>>(device, job);
  launch_stream<T, PackedSums<T, Format, 2, 2>>(device, job);
}

}  // namespace
}  // namespace cuda

void backend::stream(const Cuda& device, const StreamJob& job) {
  using namespace cuda;
  if (job.is_first && lists_groups(job)) list_groups(device, job);
  launch<low_rank_kernel>(device, job.num_slots() * job.lora.a.rows, kLowRankThreads, job);
  visit_float(job.in.dtype, [&](auto type) {
    using T = decltype(type);
    const Packed& packed = job.linear.packed;
    const bool is_aligned = !packed.is_present && is_vectorised(job.in) && is_vectorised(job.linear.weight) &&
                            job.linear.expert_stride % kPerVector<T> == 0 &&
                            (!job.linear.transposed || job.out.cols % kPerVector<T> == 0);
    if constexpr (sizeof(T) == 2) {
      if (packed.is_regular && is_vectorised(job.in)) {
        return visit_format(packed.format,
                            [&](auto format) { launch_packed<T, decltype(format)>(device, job); });
      }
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
