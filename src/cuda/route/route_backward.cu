#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/route/logits.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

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

void backend::route_backward(const Cuda& device, const RouteBackwardJob& job) {
  using namespace cuda;
  visit_float(job.logits.dtype, [&](auto type) {
    launch<backward_kernel<decltype(type)>>(
        device, ceil_div(job.logits.rows, kRouteThreads / kWarp), kRouteThreads, job);
  });
}

}  // namespace tokenyard::detail
