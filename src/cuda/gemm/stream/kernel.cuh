// The stream kernels multiply a few tokens without a plan. A block takes a tile of outputs for a
// group of slots with one expert. Its warps split K, and their sums are added in a fixed order.
#pragma once

#include "cuda/common/scalars.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/gemm/stream/low_rank.cuh"
#include "cuda/gemm/stream/mainloops.cuh"
#include "cuda/gemm/stream/packed_mainloop.cuh"
#include "cuda/gemm/stream/team_mainloop.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {

/// Starts to load the routing weight of this thread's member, if it has one, and a LoRA's b.
template <int kOutputs, int kGroups>
__device__ __forceinline__ bool look_ahead(const StreamJob& job, const SlotGroup (&team)[kGroups],
                                           const GatedTile& tile, PendingFloat& weight) {
  if (job.has_lora() && threadIdx.x < kOutputs) {
    const int64_t output = tile.output_or(static_cast<int>(threadIdx.x), 0);
    prefetch_to_l2(address_of(elements_of(job.linear.lora.b), 0,
                              place_in(job.linear.lora.b, team[0].expert, output, 0)));
  }
  if (job.is_first || threadIdx.x >= kGroups * kGroupSlots) return false;
  const int32_t slot = team[threadIdx.x / kGroupSlots].slots[threadIdx.x % kGroupSlots];
  const auto k = static_cast<int32_t>(job.ids.cols);
  if (slot >= 0) weight.load(job.weights, slot / k, slot % k);
  return slot >= 0;
}

/// This adds up the parts of a split K, and finishes them. A thread keeps to one column.
template <class T, int kGroups, int kSplitK, int kOutputs>
__device__ __forceinline__ void finish(
    const StreamJob& job, const SlotGroup (&team)[kGroups], const GatedTile& tile,
    const float* weights, float (&accumulators)[kGroups][kSplitK][kGroupSlots][kOutputs]) {
  static_assert(kStreamThreads % kOutputs == 0);
  for (int g = 0; job.has_lora() && g < kGroups; ++g)
    add_low_rank(job, team[g], tile, accumulators[g][0]);
  const int first =
      static_cast<int>(job.is_gated() ? threadIdx.x / (kOutputs / 2) : threadIdx.x / kOutputs);
  const int col = static_cast<int>(threadIdx.x) - first * tile.size;
  if (tile.first + col >= job.out.cols) return;
  const int places[2] = {tile.gate_place(col), tile.up_place(col)};
  float biases[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (job.linear.bias.data != nullptr)
      biases[i] = widen(row_of<T>(job.linear.bias, team[0].expert)[tile.output(places[i])]);
  }
  const FormulasFor<T> formulas(job.activation);
  const int step = (job.is_gated() ? 2 : 1) * kStreamThreads / kOutputs;
  for (uint32_t member = first; member < kGroups * kGroupSlots; member += step) {
    const int32_t slot = team[member / kGroupSlots].slots[member % kGroupSlots];
    if (slot < 0) break;
    const auto total = [&](int i) {
      float sum = biases[i];
#pragma unroll
      for (const auto& share : accumulators[member / kGroupSlots])
        sum += share[member % kGroupSlots][places[i]];
      return sum;
    };
    float result = total(0);
    if (job.is_first) {
      const float up = total(1);
      formulas.visit_kind([&](auto kind) { result = formulas.forward(kind, result, up); });
    } else {
      result *= weights[member];
    }
    row_of<T>(job.out, slot)[tile.first + col] = narrow<T>(result);
  }
}

/// The second product is launched only once the first has waited, so its groups and weights are
/// ready. It waits for its inputs when its first weights are on their way. A LoRA's kernel has
/// waited before either product, to the same effect.
__device__ __forceinline__ void await_groups(const StreamJob& job) {
  if (job.is_first && !job.has_lora()) await_inputs();
}

template <class T, class Mainloop>
__global__ void __launch_bounds__(kStreamThreads, Mainloop::kBlocksPerSm)
    stream_kernel(StreamJob job, uint32_t tiles) {
  __shared__ SlotGroup group[1];
  __shared__ float weights[kGroupSlots];
  __shared__ float accumulators[1][Mainloop::kSplitK][kGroupSlots][Mainloop::kOutputs];
  const auto index = static_cast<int32_t>(blockIdx.x / tiles);
  const GatedTile tile = job.tile(Mainloop::kOutputs, blockIdx.x % tiles);
  await_groups(job);
  if (lists_groups(job)) {
    if (threadIdx.x == 0) group[0] = job.groups[index];
  } else if (threadIdx.x < kWarp) {
    find_group(job, index, group[0]);
  }
  __syncthreads();
  const int32_t expert = group[0].expert;
  if (expert < 0) return await_inputs();

  PendingFloat weight;
  const bool has_weight = look_ahead<Mainloop::kOutputs>(job, group, tile, weight);
  Mainloop::run({job, tile, expert, row_of<T>(job.linear.of(expert), 0), group[0].slots},
                accumulators[0]);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  await_inputs();  // A LoRA's rows may be late, or this warp may have had no part of K.
  __syncthreads();
  finish<T>(job, group, tile, weights, accumulators);
}

template <class T, class Mainloop>
__global__ void __launch_bounds__(kStreamThreads, Mainloop::kBlocksPerSm)
    team_kernel(StreamJob job, uint32_t tiles) {
  __shared__ SlotGroup team[Mainloop::kGroups];
  __shared__ float weights[Mainloop::kGroups * kGroupSlots];
  auto& accumulators =
      *reinterpret_cast<float(*)[Mainloop::kGroups][1][kGroupSlots][Mainloop::kOutputs]>(
          shared_memory<uint4>());
  const GatedTile tile = job.tile(Mainloop::kOutputs, blockIdx.x % tiles);
  await_groups(job);
  if (threadIdx.x < Mainloop::kGroups)
    team[threadIdx.x] = job.groups[blockIdx.x / tiles * Mainloop::kGroups + threadIdx.x];
  __syncthreads();
  if (team[0].expert < 0) return await_inputs();

  PendingFloat weight;
  const bool has_weight = look_ahead<Mainloop::kOutputs>(job, team, tile, weight);
  Mainloop::run({job, tile, team[0].expert, nullptr, team[0].slots}, team, accumulators);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  __syncthreads();
  finish<T>(job, team, tile, weights, accumulators);
}

template <class T, class Mainloop>
void launch_teams(const Cuda& device, const StreamJob& job) {
  const int64_t tiles = job.count_tiles(Mainloop::kOutputs);
  launch<team_kernel<T, Mainloop>>(device, job.most_groups() / Mainloop::kGroups * tiles,
                                   {kStreamThreads, Mainloop::kSharedBytes}, job,
                                   static_cast<uint32_t>(tiles));
}

template <class T, class Mainloop>
void launch_stream(const Cuda& device, const StreamJob& job) {
  const int64_t tiles = job.count_tiles(Mainloop::kOutputs);
  launch<stream_kernel<T, Mainloop>>(
      device, (lists_groups(job) ? job.most_groups() : job.num_slots()) * tiles, kStreamThreads,
      job, static_cast<uint32_t>(tiles));
}

template <class T>
void dense_stream(const Cuda& device, const StreamJob& job, Kernel kernel) {
  if (kernel == Kernel::kPlainStream) return launch_stream<T, PlainMainloop<T, false>>(device, job);
  if constexpr (sizeof(T) == 2) {
    if (kernel == Kernel::kKMajorStream) return launch_stream<T, KMajorMainloop<T>>(device, job);
    if (kernel == Kernel::kMnMajorStream) return launch_stream<T, MnMajorMainloop<T>>(device, job);
  } else {
    if (kernel == Kernel::kFloatStream)
      return launch_stream<T, PlainMainloop<T, true>>(device, job);
  }
  lacks_form(kernel);
}

/// A few slots make few blocks, which each need more loads in flight. Once they would take a second
/// wave, wide tiles are quicker, if the registers hold them. Larger batches gain from the widest,
/// which pay for a block's start and end, unless K is long and the scales are cheap. None of these
/// shapes changes a result.
template <class T, class Format>
void packed_stream(const Cuda& device, const StreamJob& job, Kernel kernel) {
  constexpr int kShortK = 1024;
  constexpr bool kHasNibbles = RunCodes<Format>::kVectors == 1;
  using Deep = PackedMainloop<T, Format, 2, kHasNibbles ? 3 : 2>;
  using Wide = PackedMainloop<T, Format, kHasNibbles ? 4 : 2, 2>;
  if (kernel == Kernel::kTeamStream) return launch_teams<T, TeamMainloop<T, Format>>(device, job);
  if (lists_groups(job) && (job.in.cols <= kShortK || !Format::kInfo.has_cheap_scales))
    return launch_stream<T, PackedMainloop<T, Format, 4, 1>>(device, job);
  const int64_t wave = int64_t{Deep::kBlocksPerSm} * device_info().multiprocessors;
  if (!lists_groups(job) && job.num_slots() * job.count_tiles(Deep::kOutputs) <= wave)
    return launch_stream<T, Deep>(device, job);
  launch_stream<T, Wide>(device, job);
}

}  // namespace tokenyard::detail::cuda
