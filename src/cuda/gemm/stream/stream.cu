// decode's matrix products, without a plan. A block takes a tile of outputs for a group of slots
// with one expert. Its warps split the depth, and their sums are added in a fixed order.
#include "core/backend.h"
#include "cuda/common/scalars.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/stream/groups.cuh"
#include "cuda/gemm/stream/low_rank.cuh"
#include "cuda/gemm/stream/packed_sums.cuh"
#include "cuda/gemm/stream/team_sums.cuh"
#include "cuda/gemm/stream/warp_sums.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

__global__ void __launch_bounds__(kGroupingThreads) group_kernel(StreamJob job) {
  list_in_block(job);
}

void list_groups(const Cuda& device, const StreamJob& job) {
  const int64_t threads = lesser<int64_t>(round_up(job.num_slots(), kWarp), kGroupingThreads);
  launch<group_kernel>(device, 1, static_cast<int>(threads), job);
}

/// Starts to load the routing weight of this thread's member, if it has one, and a LoRA's b.
template <int kGroups>
__device__ __forceinline__ bool look_ahead(const StreamJob& job, const Group (&team)[kGroups],
                                           const OutputRun& tile, PendingFloat& weight) {
  if (job.has_lora() && static_cast<int>(threadIdx.x) < tile.size) {
    const int64_t output = greater<int64_t>(tile.output(static_cast<int>(threadIdx.x)), 0);
    prefetch_to_l2(
        address_of(elements_of(job.lora.b), 0, place_in(job.lora.b, team[0].expert, output, 0)));
  }
  if (job.is_first || threadIdx.x >= kGroups * kGroupSlots) return false;
  const int32_t slot = team[threadIdx.x / kGroupSlots].slots[threadIdx.x % kGroupSlots];
  const auto k = static_cast<int32_t>(job.ids.cols);
  if (slot >= 0) weight.load(job.weights, slot / k, slot % k);
  return slot >= 0;
}

/// Adds up the shares of the sums, and finishes them. A thread keeps to one column.
template <class T, int kGroups, int kShares, int kOutputs>
__device__ __forceinline__ void finish(const StreamJob& job, const Group (&team)[kGroups],
                                       const OutputRun& tile, const float* weights,
                                       float (&sums)[kGroups][kShares][kGroupSlots][kOutputs]) {
  static_assert(kStreamThreads % kOutputs == 0);
  for (int g = 0; job.has_lora() && g < kGroups; ++g) add_low_rank(job, team[g], tile, sums[g][0]);
  const int first =
      static_cast<int>(job.is_gated() ? threadIdx.x / (kOutputs / 2) : threadIdx.x / kOutputs);
  const int col = static_cast<int>(threadIdx.x) - first * tile.width;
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
      for (const auto& share : sums[member / kGroupSlots])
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

template <class T, class WarpSums>
__global__ void __launch_bounds__(kStreamThreads, WarpSums::kBlocksPerSm)
    stream_kernel(StreamJob job, uint32_t tiles) {
  __shared__ Group group[1];
  __shared__ float weights[kGroupSlots];
  __shared__ float sums[1][WarpSums::kShares][kGroupSlots][WarpSums::kOutputs];
  const auto index = static_cast<int32_t>(blockIdx.x / tiles);
  const OutputRun tile(job, WarpSums::kOutputs, blockIdx.x % tiles);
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
  const bool has_weight = look_ahead(job, group, tile, weight);
  WarpSums::run({job, tile, expert, row_of<T>(job.linear.of(expert), 0), group[0].slots}, sums[0]);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  await_inputs();  // for a LoRA's rows, or if this warp had no share of the depth
  __syncthreads();
  finish<T>(job, group, tile, weights, sums);
}

template <class T, class Sums>
__global__ void __launch_bounds__(kStreamThreads, Sums::kBlocksPerSm)
    team_kernel(StreamJob job, uint32_t tiles) {
  __shared__ Group team[Sums::kGroups];
  __shared__ float weights[Sums::kGroups * kGroupSlots];
  auto& sums = *reinterpret_cast<float(*)[Sums::kGroups][1][kGroupSlots][Sums::kOutputs]>(
      shared_memory<uint4>());
  const OutputRun tile(job, Sums::kOutputs, blockIdx.x % tiles);
  await_groups(job);
  if (threadIdx.x < Sums::kGroups)
    team[threadIdx.x] = job.groups[blockIdx.x / tiles * Sums::kGroups + threadIdx.x];
  __syncthreads();
  if (team[0].expert < 0) return await_inputs();

  PendingFloat weight;
  const bool has_weight = look_ahead(job, team, tile, weight);
  Sums::run({job, tile, team[0].expert, nullptr, team[0].slots}, team, sums);
  if (has_weight) weights[threadIdx.x] = weight.value(job.weights.dtype);
  __syncthreads();
  finish<T>(job, team, tile, weights, sums);
}

template <class T, class Sums>
void launch_teams(const Cuda& device, const StreamJob& job) {
  const int64_t tiles = OutputRun::count(job, Sums::kOutputs);
  launch<team_kernel<T, Sums>>(device, job.most_groups() / Sums::kGroups * tiles,
                               {kStreamThreads, Sums::kSharedBytes}, job,
                               static_cast<uint32_t>(tiles));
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
  if (job.team > 1) return launch_teams<T, TeamSums<T, Format>>(device, job);
  if (!lists_groups(job))
    return launch_stream<T, PackedSums<T, Format, 2, Format::kBits == 4 ? 3 : 2>>(device, job);
  if (job.in.cols <= kShortDepth) return launch_stream<T, PackedSums<T, Format, 4, 1>>(device, job);
  launch_stream<T, PackedSums<T, Format, 2, 2>>(device, job);
}

}  // namespace
}  // namespace cuda

void backend::stream(const Cuda& device, const StreamJob& job) {
  using namespace cuda;
  if constexpr (TOKENYARD_HAS_SM90) {
    if (job.team == kWideTeamGroups) return sm90::stream_wide_teams(device, job);
  }
  if (job.is_first && lists_groups(job)) list_groups(device, job);
  launch<low_rank_kernel>(device, job.num_slots() * job.lora.a.rows, kLowRankThreads, job);
  visit_float(job.in.dtype, [&](auto type) {
    using T = decltype(type);
    const Packed& packed = job.linear.packed;
    const bool is_aligned = !packed.is_present && is_vectorised(job.in) &&
                            is_vectorised(job.linear.weight) &&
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
