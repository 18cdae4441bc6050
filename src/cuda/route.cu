// route: one launch from logits to weights and ids. Tokens never meet, and every sum over lanes has
// a fixed order.
#include <algorithm>
#include <bit>

#include "core/backend.h"
#include "cuda/grid.cuh"
#include "cuda/launch.cuh"
#include "cuda/logits.cuh"
#include "cuda/tournament.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// For up to 32 experts without groups. 2^lane_bits adjacent lanes take a token, an expert each,
/// and a lane finds its expert's place by counting those that beat it.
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
  row_of<int32_t>(job.ids, token)[place] = expert;
  row_of<float>(job.weights, token)[place] = job.weighing.weight(score, sum);
}

/// Fills `ids` with this lane's choices.
template <class T, int kBatch>
__device__ void choose(const RouteJob& job, const Logits<T>& logits, SoftmaxSums sums,
                       int (&ids)[kChoicesPerLane]) {
  const int words = Tournament::words(job.num_experts(), job.groups);
  Tournament tournament(shared_memory<uint32_t>() + threadIdx.x / kWarp * words, job.num_experts());
  if (job.ranks_by_score()) {
    logits.template for_each<kBatch>(job.bias, [&](int expert, float logit, float bias) {
      tournament.enter(expert, key_of(job.weighing.score_of(logit, sums) + bias));
    });
    if (job.groups > 1) tournament.limit_to_groups(job);
  } else {
    logits.template for_each<kBatch>(
        {}, [&](int expert, float logit, float) { tournament.enter(expert, key_of(logit)); });
  }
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

/// A warp takes a token. Each lane loads kBatch logits at a time.
template <class T, int kBatch>
__global__ void __launch_bounds__(kRouteThreads) route_kernel(RouteJob job) {
  const int64_t token = grid_index() / kWarp;
  await_inputs();
  if (token >= job.logits.rows) return;
  const Logits<T> logits(job.logits, token);
  const auto choice = [&](int i) { return i * kWarp + logits.lane; };
  SoftmaxSums sums = job.needs_softmax_sums() ? logits.softmax_sums() : SoftmaxSums{};

  int ids[kChoicesPerLane] = {-1, -1};
  if (job.given.data == nullptr) {
    choose<T, kBatch>(job, logits, sums, ids);
    if (!job.needs_softmax_sums()) sums.max = logits.at(shuffle(ids[0], 0));
  }
  float scores[kChoicesPerLane] = {};
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (choice(i) >= job.k()) break;
    if (job.given.data != nullptr) ids[i] = job.given_id(token, choice(i));
    if (checked_index(ids[i], job.num_experts()) >= 0)
      scores[i] = job.weighing.score_of(logits.at(ids[i]), sums);
  }
  const float sum = job.weighing.renormalize ? sum_of_lanes(scores[0] + scores[1]) : 0;
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (choice(i) >= job.k()) break;
    const bool is_valid = checked_index(ids[i], job.num_experts()) >= 0;
    row_of<int32_t>(job.ids, token)[choice(i)] = ids[i];
    row_of<float>(job.weights, token)[choice(i)] =
        is_valid ? job.weighing.weight(scores[i], sum) : 0;
  }
}

/// A warp takes a token. It writes every logit's share of the gradient, and then each lane
/// overwrites those of its own choices.
template <class T>
__global__ void __launch_bounds__(kRouteThreads) backward_kernel(RouteBackwardJob job) {
  const int64_t token = grid_index() / kWarp;
  await_inputs();
  if (token >= job.logits.rows) return;
  const Logits<T> logits(job.logits, token);
  const Weighing weighing = job.weighing;
  const auto k = static_cast<int>(job.ids.cols);
  const bool is_softmax = weighing.score == Score::kSoftmax;
  const SoftmaxSums sums = is_softmax ? logits.softmax_sums() : SoftmaxSums{};

  int ids[kChoicesPerLane];
  float scores[kChoicesPerLane] = {};
  float grads[kChoicesPerLane] = {};
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    const int choice = i * kWarp + logits.lane;
    ids[i] =
        choice < k ? checked_index(integer_at(job.ids, token, choice), logits.num_experts) : -1;
    if (ids[i] < 0) continue;
    scores[i] = weighing.score_of(logits.at(ids[i]), sums);
    grads[i] = row_of<float>(job.grad_weights, token)[choice];
  }
  const float sum = sum_of_lanes(scores[0] + scores[1]);
  const float dot = sum_of_lanes(scores[0] * grads[0] + scores[1] * grads[1]);
  const float shared = is_softmax ? weighing.shared_gradient(sum, dot) : 0;
  T* out = row_of<T>(job.grad_logits, token);
  logits.template for_each<4>({}, [&](int expert, float logit, float) {
    out[expert] = narrow<T>(is_softmax ? shared * weighing.score_of(logit, sums) : 0);
  });

  // Given ids may repeat. The first choice of an expert writes the total for all of them.
  float totals[kChoicesPerLane];
  bool is_first[kChoicesPerLane] = {true, true};
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    totals[i] = shared * scores[i];
    if (ids[i] >= 0)
      grads[i] = weighing.own_gradient(grads[i], logits.at(ids[i]), scores[i], sum, dot);
  }
  for (int other = 0; other < k; ++other) {
    const int id = shuffle(other < kWarp ? ids[0] : ids[1], other % kWarp);
    const float grad = shuffle(other < kWarp ? grads[0] : grads[1], other % kWarp);
#pragma unroll
    for (int i = 0; i < kChoicesPerLane; ++i) {
      if (id != ids[i]) continue;
      totals[i] += grad;
      is_first[i] &= other >= i * kWarp + logits.lane;
    }
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kChoicesPerLane; ++i) {
    if (ids[i] >= 0 && is_first[i]) out[ids[i]] = narrow<T>(totals[i]);
  }
}

}  // namespace
}  // namespace cuda

void backend::route(const Cuda& device, const RouteJob& job) {
  using namespace cuda;
  if (job.num_experts() <= kWarp && job.groups == 1 && job.given.data == nullptr) {
    const int lane_bits = std::countr_zero(std::bit_ceil(static_cast<uint32_t>(job.num_experts())));
    return launch<few_experts_kernel>(device, ceil_div(job.logits.rows << lane_bits, kIndexThreads),
                                      kIndexThreads, job, lane_bits);
  }
  const int bytes = Tournament::words(job.num_experts(), job.groups) * 4;
  const int warps = std::clamp(kPlainSharedBytes / bytes, 1, kRouteThreads / kWarp);
  const int64_t blocks = ceil_div(job.logits.rows, warps);
  const Block block{warps * kWarp, warps * bytes};
  visit_float(job.logits.dtype, [&](auto type) {
    if (job.num_experts() <= 4 * kWarp) {
      launch<route_kernel<decltype(type), 4>>(device, blocks, block, job);
    } else {
      launch<route_kernel<decltype(type), 8>>(device, blocks, block, job);
    }
  });
}

void backend::route_backward(const Cuda& device, const RouteBackwardJob& job) {
  using namespace cuda;
  visit_float(job.logits.dtype, [&](auto type) {
    launch<backward_kernel<decltype(type)>>(
        device, ceil_div(job.logits.rows, kRouteThreads / kWarp), kRouteThreads, job);
  });
}

}  // namespace tokenyard::detail
