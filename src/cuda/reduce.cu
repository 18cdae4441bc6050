// reduce over a plan: a token's rows are its k slots, in choice order.
#include "core/backend.h"
#include "cuda/reduce.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

struct SlotTerms {
  const int32_t* rows;
  int64_t weight;
  int32_t left;
  int32_t num_rows;

  [[nodiscard]] __device__ bool done() const { return left <= 0; }

  __device__ Term next() {
    const int32_t row = left-- > 0 ? *rows : -1;
    ++rows;
    return {checked_index(row, num_rows), weight++};
  }
};

struct SlotLists {
  Routes routes;

  __device__ void prefetch(const ReduceJob& job, int32_t token) const {
    if (routes.k == 0) return;
    prefetch_to_l2(routes.rows + int64_t{token} * routes.k);
    if (job.weights.data != nullptr) prefetch_to_l2(address_of(job.weights, token));
  }

  [[nodiscard]] __device__ SlotTerms terms(const ReduceJob& job, int32_t token) const {
    return {routes.rows + int64_t{token} * routes.k, token * job.weights.stride, routes.k,
            routes.num_rows};
  }
};

}  // namespace
}  // namespace cuda

void backend::reduce(const Cuda& device, const ReduceJob& job, const Routes& routes) {
  using namespace cuda;
  const SlotLists lists{routes};
  if (Tiling::of(vectors_per_row(job.out)).blocks(job.out.rows) <= kReduceSmallGrid) {
    launch_reduce<ReduceSmall>(device, job, lists);
  } else if (routes.k <= ReduceFew::kRows) {
    launch_reduce<ReduceFew>(device, job, lists);
  } else {
    launch_reduce<ReduceMany>(device, job, lists);
  }
}

}  // namespace tokenyard::detail
