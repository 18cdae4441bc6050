// These are the router's losses. A warp takes a token, and then one block adds the tokens up in an
// order that depends on their number alone.
#include "core/backend.h"
#include "core/route/token_losses.h"
#include "cuda/common/grid.cuh"
#include "cuda/route/logits.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// A warp adds up the sums of this block's warps, one in each lane.
constexpr int kTotalsThreads = kWarp * kWarp;

/// Lane i takes experts i, i + 32 and so on.
template <class T, class Count>
struct WarpToken : ScalarMath<Sum<T>> {
  using S = Sum<T>;

  const T* logits;
  const Count* demands;
  int count;

  __device__ WarpToken(const ConstMatrix& all, int64_t token, const Count* demand)
      : logits(row_of<T>(all, token)), demands(demand), count(static_cast<int>(all.cols)) {}

  __device__ static S sum(S value) { return sum_of_lanes(value); }
  __device__ static S max(S value) { return max_of_lanes(value); }

  template <class Visit>
  __device__ void for_each(Visit visit) const {
    for (int expert = lane(); expert < count; expert += kWarp) visit(expert);
  }
  [[nodiscard]] __device__ S logit(int expert) const { return widen(logits[expert]); }
  [[nodiscard]] __device__ S demand(int expert) const { return static_cast<S>(demands[expert]); }
};

template <class T>
__global__ void __launch_bounds__(kRouteThreads) terms_kernel(RouterLossesJob job) {
  const int64_t token = grid_index() / kWarp;
  await_inputs();
  if (token >= job.tokens.logits.rows) return;
  const WarpToken<T, int32_t> own(job.tokens.logits, token, job.demand);
  Losses<Sum<T>> terms{};
  if (job.tokens.is_real(token)) terms = TokenLosses(own, job.tokens.score).terms();
  if (lane() == 0) job.keep(token, terms);
}

__device__ LossTotals totals_of_warp(const LossTotals& own) {
  return {sum_of_lanes(own.balance), sum_of_lanes(own.z), sum_of_lanes(own.real_tokens),
          sum_of_lanes(own.demand)};
}

template <class S>
__global__ void __launch_bounds__(kTotalsThreads) totals_kernel(RouterLossesJob job) {
  __shared__ LossTotals of_warps[kWarp];
  const auto thread = static_cast<int>(threadIdx.x);
  await_inputs();
  const LossTotals of_warp = totals_of_warp(job.totals<S>(thread, kTotalsThreads));
  if (lane() == 0) of_warps[thread / kWarp] = of_warp;
  __syncthreads();
  if (thread < kWarp) job.finish<S>(totals_of_warp(of_warps[thread]), thread, kWarp);
}

template <class T>
__global__ void __launch_bounds__(kRouteThreads) gradient_kernel(RouterLossesBackwardJob job) {
  using S = Sum<T>;
  const int64_t token = grid_index() / kWarp;
  await_inputs();
  if (token >= job.tokens.logits.rows) return;
  const WarpToken<T, S> own(job.tokens.logits, token, job.scaled_demand<S>());
  T* out = row_of<T>(job.grad_logits, token);
  if (!job.tokens.is_real(token)) return own.for_each([&](int expert) { out[expert] = T{}; });
  TokenLosses(own, job.tokens.score)
      .differentiate(job.grads_of_terms<S>(),
                     [&](int expert, S grad) { out[expert] = narrow<T>(grad); });
}

int64_t blocks_for(const RoutedTokens& tokens) {
  return ceil_div(tokens.logits.rows, kRouteThreads / kWarp);
}

}  // namespace
}  // namespace cuda

void backend::router_losses(const Cuda& device, const RouterLossesJob& job) {
  using namespace cuda;
  visit_float(job.tokens.logits.dtype, [&](auto type) {
    using T = decltype(type);
    launch<terms_kernel<T>>(device, blocks_for(job.tokens), kRouteThreads, job);
    launch<totals_kernel<Sum<T>>>(device, 1, kTotalsThreads, job);
  });
}

void backend::router_losses_backward(const Cuda& device, const RouterLossesBackwardJob& job) {
  using namespace cuda;
  visit_float(job.tokens.logits.dtype, [&](auto type) {
    launch<gradient_kernel<decltype(type)>>(device, blocks_for(job.tokens), kRouteThreads, job);
  });
}

}  // namespace tokenyard::detail
