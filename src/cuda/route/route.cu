// One launch goes from logits to weights and ids. Tokens never meet, and every sum over lanes has a
// fixed order.
#include <algorithm>
#include <bit>

#include "core/backend.h"
#include "core/route/ids.h"
#include "cuda/common/grid.cuh"
#include "cuda/route/logits.cuh"
#include "cuda/route/sorted_lanes.cuh"
#include "cuda/route/tournament.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

TOKENYARD_INLINE bool has_few_experts(const RouteJob& job) {
  return job.num_experts() <= kWarp && job.groups == 1;
}

/// This is for up to 32 experts without groups. 2^lane_bits adjacent lanes take a token, an expert
/// each, and a lane finds its expert's place by counting those that beat it.
__global__ void __launch_bounds__(kIndexThreads) few_experts_kernel(RouteJob job, int lane_bits) {
  const int lanes = 1 << lane_bits;
  const int64_t token = grid_index() >> lane_bits;
  const int expert = static_cast<int>(threadIdx.x) & (lanes - 1);
  const bool exists = token < job.logits.rows && expert < job.num_experts();
  const auto value = [&](const ConstMatrix& matrix, int64_t row) {
    float values[1];
    load_floats(
        matrix, values, [&](int) { return exists; },
        [&](int) { return row * matrix.stride + expert; });
    return values[0];
  };
  await_inputs();
  const float logit = value(job.logits, token);
  const float bias = job.bias.data != nullptr ? value(job.bias, 0) : 0;

  SoftmaxSums sums;
  if (job.weighing.score == Score::kSoftmax) {
    sums.max = exists ? logit : -INFINITY;
    for (int mask = 1; mask < lanes; mask *= 2)
      sums.max = fmaxf(sums.max, shuffle_xor(sums.max, mask));
    if (job.needs_softmax_sums())
      sums.total = sum_of_lanes(exists ? expf(logit - sums.max) : 0, lanes);
  }
  const float score = job.weighing.score_of(logit, sums);
  const uint32_t key = exists ? key_of(job.ranks_by_score() ? score + bias : logit) : kExcludedKey;
  int place = 0;
#pragma unroll 8
  for (int mask = 0; mask < lanes; ++mask)
    place += shuffle_xor(key, mask) >= key + ((expert ^ mask) < expert ? 0 : 1) ? 1 : 0;

  const bool chosen = exists && place < job.k();
  const float sum = sum_of_lanes(chosen ? score : 0, lanes);
  if (!chosen) return;
  set_id(job.ids, token, place, expert);
  set_float(job.weights, token, place, job.weighing.weight(score, sum));
}

/// This calls visit(key), where key(logit, bias) ranks an expert. That keeps branches out of the
/// loops.
template <class Visit>
__device__ __forceinline__ void visit_keys(const RouteJob& job, SoftmaxSums sums, Visit visit) {
  if (!job.ranks_by_score()) {
    visit([](float logit, float) { return key_of(logit); });
  } else if (job.weighing.score == Score::kSigmoid) {
    visit([](float logit, float bias) { return key_of(sigmoid(logit) + bias); });
  } else {
    visit(
        [&](float logit, float bias) { return key_of(job.weighing.score_of(logit, sums) + bias); });
  }
}

/// This fills `ids` with this lane's choices, for any options.
template <class T>
__device__ void choose_by_tournament(const RouteJob& job, const Logits<T>& logits, SoftmaxSums sums,
                                     int (&ids)[kChoicesPerLane]) {
  const int words = Tournament::words(job.num_experts(), job.groups);
  Tournament tournament(shared_memory<uint32_t>() + threadIdx.x / kWarp * words, job.num_experts());
  visit_keys(job, sums, [&](auto key) {
    logits.template for_each<8>(job.bias, [&](int expert, float logit, float bias) {
      tournament.enter(expert, key(logit, bias));
    });
  });
  if (job.groups > 1) tournament.limit_to_groups(job);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int count = lesser(job.k() - i * kWarp, kWarp);
#pragma unroll 1
    for (int lane = 0; lane < count; ++lane) {
      const int expert = tournament.pick();
      if (lane == logits.lane) ids[i] = expert;
    }
  }
}

template <class T, int kRun>
struct alignas(sizeof(T) * kRun < 16 ? sizeof(T) * kRun : 16) Run {
  T values[kRun];
};

/// This says whether choose_in_runs can do this job.
template <class T, int kRun>
bool fits_runs(const RouteJob& job) {
  const auto is_aligned = [](const ConstMatrix& matrix, uintptr_t bytes) {
    return (reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride * size_of(matrix.dtype)) %
               bytes ==
           0;
  };
  const auto group_size = static_cast<uint32_t>(job.group_size);
  return job.num_experts() <= kRun * kWarp && group_size % kRun == 0 && job.k() <= kWarp &&
         (job.groups == 1 || (std::has_single_bit(group_size) && job.group_top <= 2)) &&
         is_aligned(job.logits, alignof(Run<T, kRun>)) &&
         (job.bias.data == nullptr ||
          (job.bias.dtype == DType::kFloat32 && is_aligned(job.bias, 16)));
}

/// This lane's choice, in a third of the tournament's instructions. The keys are the same.
template <class T, int kRun>
__device__ int choose_in_runs(const RouteJob& job, const Logits<T>& logits, SoftmaxSums sums) {
  using Keys = typename SortedLanes<kRun>::Keys;
  __shared__ Keys runs[kRouteThreads];
  Keys keys{};
  if (logits.lane * kRun < job.num_experts()) {
    const Run<T, kRun> own = reinterpret_cast<const Run<T, kRun>*>(logits.row)[logits.lane];
    Run<float, kRun> bias{};
    if (job.bias.data != nullptr)
      bias = static_cast<const Run<float, kRun>*>(job.bias.data)[logits.lane];
    visit_keys(job, sums, [&](auto key) {
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        keys.values[i] = key(static_cast<float>(widen(own.values[i])), bias.values[i]);
    });
  }
  SortedLanes<kRun> lanes(runs + threadIdx.x / kWarp * kWarp, keys);
  if (job.groups > 1) lanes.limit_to_groups(job, job.group_size / kRun);
  return lanes.pick(job.k());
}

/// A warp takes a token. kRun is 0 for the tournament.
template <class T, int kRun>
__global__ void __launch_bounds__(kRouteThreads, kRun == 4 ? most_resident(kRouteThreads) : 10)
    route_kernel(RouteJob job) {
  constexpr int kChoices = kRun == 0 ? kChoicesPerLane : 1;
  const int64_t token = grid_index() / kWarp;
  await_inputs();
  if (token >= job.logits.rows) return;
  const Logits<T> logits(job.logits, token);
  const auto choice = [&](int i) { return i * kWarp + logits.lane; };
  const bool is_given = job.given.data != nullptr;
  const bool has_sums = is_given ? job.weighing.score == Score::kSoftmax : job.needs_softmax_sums();
  SoftmaxSums sums = has_sums ? logits.softmax_sums() : SoftmaxSums{};

  int ids[kChoicesPerLane] = {-1, -1};
  if (!is_given) {
    if constexpr (kRun == 0) {
      choose_by_tournament(job, logits, sums, ids);
    } else {
      ids[0] = choose_in_runs<T, kRun>(job, logits, sums);
    }
    if (!job.needs_softmax_sums()) sums.max = logits.at(shuffle(ids[0], 0));
  } else {
    bool holds_best = false;
#pragma unroll
    for (int i = 0; i < kChoices; ++i) {
      if (choice(i) < job.k()) ids[i] = job.given_id(token, choice(i));
      holds_best |= checked_index(ids[i], job.num_experts()) >= 0 && logits.at(ids[i]) == sums.max;
    }
    if (ballot(holds_best) != 0 && !job.needs_softmax_sums()) sums.total = 1;
  }
  float scores[kChoicesPerLane] = {};
#pragma unroll
  for (int i = 0; i < kChoices; ++i) {
    if (choice(i) >= job.k()) break;
    if (checked_index(ids[i], job.num_experts()) >= 0)
      scores[i] = job.weighing.score_of(logits.at(ids[i]), sums);
  }
  float term = scores[0] + scores[1];
  if (is_given && has_few_experts(job) && job.k() <= kWarp) {  // That kernel adds by expert.
    term = 0;
    for (int lane = 0; lane < job.k(); ++lane) {
      const float score = shuffle(scores[0], lane);
      if (shuffle(ids[0], lane) == logits.lane) term += score;
    }
  }
  const float sum = job.weighing.renormalize ? sum_of_lanes(term) : 0;
#pragma unroll
  for (int i = 0; i < kChoices; ++i) {
    if (choice(i) >= job.k()) break;
    const bool is_valid = checked_index(ids[i], job.num_experts()) >= 0;
    set_id(job.ids, token, choice(i), ids[i]);
    set_float(job.weights, token, choice(i), is_valid ? job.weighing.weight(scores[i], sum) : 0);
  }
}

}  // namespace
}  // namespace cuda

void backend::route(const Cuda& device, const RouteJob& job) {
  using namespace cuda;
  if (has_few_experts(job) && job.given.data == nullptr) {
    const int lane_bits = std::countr_zero(std::bit_ceil(static_cast<uint32_t>(job.num_experts())));
    return launch<few_experts_kernel>(device, ceil_div(job.logits.rows << lane_bits, kIndexThreads),
                                      kIndexThreads, job, lane_bits);
  }
  visit_float(job.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const int64_t blocks = ceil_div(job.logits.rows, kRouteThreads / kWarp);
    if (fits_runs<T, 4>(job)) return launch<route_kernel<T, 4>>(device, blocks, kRouteThreads, job);
    if (fits_runs<T, 8>(job)) return launch<route_kernel<T, 8>>(device, blocks, kRouteThreads, job);
    const int bytes = Tournament::words(job.num_experts(), job.groups) * 4;
    const int warps = std::clamp(kPlainSharedBytes / bytes, 1, kRouteThreads / kWarp);
    launch<route_kernel<T, 0>>(device, ceil_div(job.logits.rows, warps),
                               {warps * kWarp, warps * bytes}, job);
  });
}

}  // namespace tokenyard::detail
