// This reduces over a plan, in which a token's rows are its k slots, in choice order.
#include "core/backend.h"
#include "cuda/move/index_set.cuh"
#include "cuda/move/reduce.cuh"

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
  RowMap row_map;

  __device__ void prefetch(const ReduceJob& job, int32_t token) const {
    if (row_map.k == 0) return;
    prefetch_to_l2(row_map.rows + int64_t{token} * row_map.k);
    if (job.weights.data != nullptr) prefetch_to_l2(address_of(job.weights, token));
  }

  template <class Shape, class T, class Columns>
  __device__ void prefetch_rows(const ReduceJob& job, int32_t token, const Columns& columns) const {
#pragma unroll 4
    for (int choice = 0; choice < lesser(row_map.k, kReducePrefetchRows); ++choice) {
      const int32_t row =
          checked_index(peek(row_map.rows + int64_t{token} * row_map.k + choice), row_map.num_rows);
#pragma unroll
      for (int v = 0; v < Shape::kVectors; ++v) {
        if (row >= 0 && columns.later(v).any())
          prefetch_to_l2(row_of<T>(job.rows, row) + columns.later(v).index(0));
      }
    }
  }

  [[nodiscard]] __device__ SlotTerms terms(const ReduceJob& job, int32_t token) const {
    return {row_map.rows + int64_t{token} * row_map.k, token * job.weights.stride, row_map.k,
            row_map.num_rows};
  }

  __device__ static bool leaves_out(const SlotTerms&) { return false; }
};

struct ChoiceTerms {
  SetWalker choices;
  const int32_t* rows;
  int64_t weights;

  [[nodiscard]] __device__ bool done() const { return choices.done(); }

  __device__ Term next() {
    const int32_t choice = choices.next();
    return {choice < 0 ? -1 : rows[choice], weights + choice};
  }
};

/// This is for a sparse plan. `chunks` blocks share a token, and each finds its choices first.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kRowThreads, kAligned ? ReduceSparse::kBlocksPerSm : 1)
    sparse_reduce_kernel(ReduceJob job, RowMap row_map, uint32_t chunks) {
  __shared__ IndexSet set;
  const auto token = static_cast<int32_t>(blockIdx.x / chunks);
  prepare_choices(row_map, token, set);
  await_inputs();
  find_choices(row_map, token, set, [](int) {});
  const ChoiceTerms terms{SetWalker(set), row_map.rows + int64_t{token} * row_map.k,
                          token * job.weights.stride};
  auto columns =
      Columns<T, kAligned>::of(job.out, token, blockIdx.x % chunks * ReduceSparse::kVectors,
                               static_cast<int>(threadIdx.x), kRowThreads);
#pragma unroll 1
  for (; columns.any(); columns = columns.later(static_cast<int>(chunks) * ReduceSparse::kVectors))
    sum_rows<ReduceSparse>(job, columns, token, terms);
}

void launch_sparse_reduce(const Cuda& device, const ReduceJob& job, const RowMap& row_map) {
  const int64_t chunks = lesser(ceil_div(vectors_per_row(job.out), kRowThreads),
                                ceil_div(8 * device_info().blocks_to_fill(), job.out.rows));
  visit_float(job.out.dtype, [&](auto type) {
    visit_alignment({job.rows, job.out}, [&](auto aligned) {
      launch<sparse_reduce_kernel<decltype(type), decltype(aligned)::value>>(
          device, job.out.rows * chunks, kRowThreads, job, row_map, static_cast<uint32_t>(chunks));
    });
  });
}

}  // namespace
}  // namespace cuda

void backend::reduce(const Cuda& device, const ReduceJob& job, const RowMap& row_map) {
  using namespace cuda;
  const SlotLists lists{row_map};
  if (is_sparse(row_map)) {
    launch_sparse_reduce(device, job, row_map);
  } else if (ThreadPartition::of(vectors_per_row(job.out)).blocks(job.out.rows) <=
             kReduceSmallGrid) {
    launch_reduce<ReduceSmall>(device, job, lists);
  } else if (row_map.k == 1) {
    launch_reduce<ReduceOne>(device, job, lists);
  } else if (row_map.k == 2) {
    launch_reduce<ReduceTwo>(device, job, lists);
  } else if (ceil_div(row_map.k, 5) < ceil_div(row_map.k, 4)) {
    launch_reduce<ReduceFive>(device, job, lists);
  } else {
    launch_reduce<ReduceFour>(device, job, lists);
  }
}

}  // namespace tokenyard::detail
