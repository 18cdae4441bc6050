// The activation as a pass of its own, forward and backward. A warp takes a row, so the dot product
// for the routing weight's gradient has a fixed order.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/span.cuh"
#include "cuda/move/tuning.h"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// Backward, the grid also zeroes the weight gradients of slots without a row.
template <class T, bool kIsBackward>
__global__ void __launch_bounds__(kRowThreads) activate_kernel(ActivateJob job) {
  const int64_t row = grid_index() / kWarp;
  const FormulasFor<T> formulas(job.activation);
  const Activation::Layout layout = job.activation.layout;
  const int32_t k = job.row_map.k;
  await_inputs();
  if (kIsBackward && grid_index() < int64_t{job.row_map.num_tokens} * k) {
    const auto own = static_cast<int32_t>(grid_index());
    if (job.row_map.own_row(own) < 0) set_float(job.grad_weights, own / k, own % k, 0.F);
  }
  if (row >= job.pre.rows) return;
  const int32_t slot = job.slot(static_cast<int32_t>(row));
  const auto weight = static_cast<Sum<T>>(slot < 0 ? 0 : float_at(job.weights, slot / k, slot % k));
  Sum<T> dot = 0;
#pragma unroll 1
  for (int64_t col = threadIdx.x % kWarp * kSpan; col < job.width; col += kWarp * kSpan) {
    const GatedTile columns{layout, static_cast<int32_t>(job.width), static_cast<int32_t>(col),
                            kSpan};
    auto pre =
        slot < 0 ? PreSpans<T>() : StoredPre<T>::load(row_of<T>(job.pre, row), columns).widened();
    if constexpr (kIsBackward) {
      if (slot >= 0) {
        auto grad = Span<T>::load(row_of<T>(job.grad, row) + col, job.width - col);
        dot += pre.differentiate(formulas, layout, grad, weight, job.width - col);
      }
      pre.store(row_of<T>(job.grad_pre, row), columns);
    } else {
      Span<T> out = slot < 0 ? Span<T>() : pre.activated(formulas, layout);
      out.scale(weight);
      out.store(row_of<T>(job.out, row) + col, job.width - col);
    }
  }
  if constexpr (kIsBackward) {
#pragma unroll
    for (int mask = kWarp / 2; mask > 0; mask /= 2) dot += shuffle_xor(dot, mask);
    if (slot >= 0 && threadIdx.x % kWarp == 0) set_float(job.grad_weights, slot / k, slot % k, dot);
  }
}

template <bool kIsBackward>
void launch_activate(const Cuda& device, const ActivateJob& job) {
  const int64_t threads =
      greater(job.pre.rows * kWarp, job.grad_weights.rows * job.grad_weights.cols);
  visit_float(job.pre.dtype, [&](auto type) {
    launch<activate_kernel<decltype(type), kIsBackward>>(device, ceil_div(threads, kRowThreads),
                                                         kRowThreads, job);
  });
}

/// `parts` blocks share an expert.
template <bool kAligned>
__global__ void __launch_bounds__(kRowThreads)
    zero_empty_kernel(const int32_t* offsets, Matrix bytes, uint32_t parts) {
  const uint32_t expert = blockIdx.x / parts;
  await_inputs();
  if (offsets[expert] != offsets[expert + 1]) return;
  auto* row = row_of<uint8_t>(bytes, expert);
  auto columns = Columns<uint8_t, kAligned>::of(bytes, expert, blockIdx.x % parts,
                                                static_cast<int>(threadIdx.x), kRowThreads);
  for (; columns.any(); columns = columns.later(static_cast<int>(parts)))
    columns.store(row, uint4{});
}

}  // namespace
}  // namespace cuda

void backend::activate(const Cuda& device, const ActivateJob& job) {
  cuda::launch_activate<false>(device, job);
}

void backend::activate_backward(const Cuda& device, const ActivateJob& job) {
  cuda::launch_activate<true>(device, job);
}

void backend::zero_empty_experts(const Cuda& device, const int32_t* offsets,
                                 const Matrix& per_expert) {
  using namespace cuda;
  const Matrix bytes = as_bytes(per_expert);
  const int64_t parts = lesser(ceil_div(vectors_per_row(bytes), kRowThreads),
                               ceil_div(16 * device_info().blocks_to_fill(), bytes.rows));
  visit_alignment({bytes}, [&](auto aligned) {
    launch<zero_empty_kernel<decltype(aligned)::value>>(
        device, bytes.rows * parts, kRowThreads, offsets, bytes, static_cast<uint32_t>(parts));
  });
}

}  // namespace tokenyard::detail
