// The activation between an expert's GEMMs, forward and backward. A warp takes a row, or forward a
// part of one, so the dot product for the routing weight's gradient has a fixed order.
#include "core/backend.h"
#include "cuda/common/columns.cuh"
#include "cuda/common/grid.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/move/tuning.h"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

using Layout = Activation::Layout;
/// Vectors that a thread of the forward activation takes, at most.
constexpr int kActivateStrips = 4;
constexpr int kRowsPerBlock = kRowThreads / kWarp;

/// A thread's adjacent columns of the activation: a vector of them if aligned, else one.
template <class T, bool kAligned>
struct Span {
  static constexpr int kCount = kAligned ? kPerVector<T> : 1;

  __device__ static Wide<T> load(const T* at) {
    if constexpr (kAligned) {
      return Wide<T>(*reinterpret_cast<const uint4*>(at));
    } else {
      Wide<T> wide;
      wide.values[0] = widen(*at);
      return wide;
    }
  }

  __device__ static void store(T* at, const Wide<T>& wide) {
    if constexpr (kAligned) {
      *reinterpret_cast<uint4*>(at) = wide.rounded();
    } else {
      *at = narrow<T>(wide.values[0]);
    }
  }
};

/// The columns of the pre-activation behind one Span.
template <class T, bool kAligned>
struct GateAndUp {
  using S = Span<T, kAligned>;

  Wide<T> gate;
  Wide<T> up;

  __device__ static GateAndUp load(const T* row, const T* bias, Layout layout, int64_t width,
                                   int64_t col) {
    const int64_t first = layout == Layout::kInterleaved ? 2 * col : col;
    const int64_t second = first + (layout == Layout::kInterleaved ? S::kCount
                                    : layout == Layout::kHalves    ? width
                                                                   : 0);
    Wide<T> both[2] = {S::load(row + first), S::load(row + second)};
    if (bias != nullptr) {
      const Wide<T> biases[2] = {S::load(bias + first), S::load(bias + second)};
#pragma unroll
      for (int i = 0; i < 2 * S::kCount; ++i)
        both[i % 2].values[i / 2] += biases[i % 2].values[i / 2];
    }
    GateAndUp loaded{both[0], both[1]};
    if (layout == Layout::kInterleaved) {
#pragma unroll
      for (int i = 0; i < 2 * S::kCount; ++i)
        (i % 2 == 0 ? loaded.gate : loaded.up).values[i / 2] =
            both[i / S::kCount].values[i % S::kCount];
    }
    return loaded;
  }

  __device__ void store(T* row, Layout layout, int64_t width, int64_t col) const {
    if (layout == Layout::kInterleaved) {
      Wide<T> both[2];
#pragma unroll
      for (int i = 0; i < 2 * S::kCount; ++i)
        both[i / S::kCount].values[i % S::kCount] = (i % 2 == 0 ? gate : up).values[i / 2];
      S::store(row + 2 * col, both[0]);
      S::store(row + 2 * col + S::kCount, both[1]);
    } else {
      S::store(row + col, gate);
      if (layout == Layout::kHalves) S::store(row + width + col, up);
    }
  }
};

/// `parts` warps share a row, and each takes every `parts`-th strip of it.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kRowThreads) activate_kernel(ActivateJob job, uint32_t parts) {
  using S = Span<T, kAligned>;
  const uint32_t row = blockIdx.x / parts * kRowsPerBlock + threadIdx.x / kWarp;
  const Formulas<ScalarMath<Sum<T>>> formulas(job.activation);
  await_inputs();
  if (row >= job.out.rows) return;
  const bool is_live = job.slot(static_cast<int32_t>(row)) >= 0;
  const auto* bias = static_cast<const T*>(job.bias_of(static_cast<int32_t>(row)));
  const int64_t step = int64_t{parts} * kWarp * S::kCount;
#pragma unroll 1
  for (int64_t col = (int64_t{blockIdx.x % parts} * kWarp + threadIdx.x % kWarp) * S::kCount;
       col < job.out.cols; col += step) {
    Wide<T> out;
    if (is_live) {
      const auto in = GateAndUp<T, kAligned>::load(row_of<T>(job.pre, row), bias,
                                                   job.activation.layout, job.out.cols, col);
      formulas.visit_kind([&](auto kind) {
#pragma unroll
        for (int i = 0; i < S::kCount; ++i)
          out.values[i] = formulas.apply(kind, in.gate.values[i], in.up.values[i]).value;
      });
    }
    S::store(row_of<T>(job.out, row) + col, out);
  }
}

/// The grid also zeroes the weight gradients of slots without a row.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kRowThreads) activate_backward_kernel(ActivateJob job) {
  using S = Span<T, kAligned>;
  const auto row = static_cast<uint32_t>(grid_index() / kWarp);
  const Formulas<ScalarMath<Sum<T>>> formulas(job.activation);
  const int32_t k = job.routes.k;
  await_inputs();
  if (grid_index() < int64_t{job.routes.num_tokens} * k) {
    const auto own = static_cast<int32_t>(grid_index());
    if (job.is_unseated(own)) set_float(job.grad_weights, own / k, own % k, 0.F);
  }
  if (row >= job.out.rows) return;
  const int32_t slot = job.slot(static_cast<int32_t>(row));
  const auto* bias = static_cast<const T*>(job.bias_of(static_cast<int32_t>(row)));
  const auto weight = static_cast<Sum<T>>(slot < 0 ? 0 : float_at(job.weights, slot / k, slot % k));
  Sum<T> dot = 0;
#pragma unroll 1
  for (int64_t col = threadIdx.x % kWarp * S::kCount; col < job.out.cols;
       col += kWarp * S::kCount) {
    GateAndUp<T, kAligned> grads;
    Wide<T> scaled;
    if (slot >= 0) {
      const Wide<T> grad = S::load(row_of<T>(job.grad, row) + col);
      const auto in = GateAndUp<T, kAligned>::load(row_of<T>(job.pre, row), bias,
                                                   job.activation.layout, job.out.cols, col);
      formulas.visit_kind([&](auto kind) {
#pragma unroll
        for (int i = 0; i < S::kCount; ++i) {
          const auto result = formulas.apply(kind, in.gate.values[i], in.up.values[i]);
          dot += grad.values[i] * result.value;
          scaled.values[i] = weight * result.value;
          grads.gate.values[i] = weight * grad.values[i] * result.by_gate;
          grads.up.values[i] = weight * grad.values[i] * result.by_up;
        }
      });
    }
    S::store(row_of<T>(job.out, row) + col, scaled);
    grads.store(row_of<T>(job.grad_pre, row), job.activation.layout, job.out.cols, col);
  }
#pragma unroll
  for (int mask = kWarp / 2; mask > 0; mask /= 2) dot += shuffle_xor(dot, mask);
  if (slot >= 0 && threadIdx.x % kWarp == 0) set_float(job.grad_weights, slot / k, slot % k, dot);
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

/// Calls visit(T{}, aligned).
template <class Visit>
void visit_rows(const ActivateJob& job, Visit visit) {
  visit_float(job.pre.dtype, [&](auto type) {
    visit_alignment({job.pre, job.bias, job.out, job.grad, job.grad_pre},
                    [&](auto aligned) { visit(type, aligned); });
  });
}

}  // namespace
}  // namespace cuda

void backend::activate(const Cuda& device, const ActivateJob& job) {
  using namespace cuda;
  const int64_t parts = ceil_div(vectors_per_row(job.out), kWarp * kActivateStrips);
  visit_rows(job, [&](auto type, auto aligned) {
    launch<activate_kernel<decltype(type), decltype(aligned)::value>>(
        device, ceil_div(job.out.rows, kRowsPerBlock) * parts, kRowThreads, job,
        static_cast<uint32_t>(parts));
  });
}

void backend::activate_backward(const Cuda& device, const ActivateJob& job) {
  using namespace cuda;
  const int64_t threads = greater(job.out.rows * kWarp, job.weights.rows * job.weights.cols);
  visit_rows(job, [&](auto type, auto aligned) {
    launch<activate_backward_kernel<decltype(type), decltype(aligned)::value>>(
        device, ceil_div(threads, kRowThreads), kRowThreads, job);
  });
}

void backend::zero_empty_experts(const Cuda& device, const int32_t* offsets,
                                 const Matrix& per_expert) {
  using namespace cuda;
  const int64_t size = size_of(per_expert.dtype);
  const Matrix bytes(per_expert.data, DType::kByte, per_expert.rows, per_expert.cols * size,
                     per_expert.stride * size);
  const int64_t parts = lesser(ceil_div(vectors_per_row(bytes), kRowThreads),
                               ceil_div(16 * device_info().blocks_to_fill(), bytes.rows));
  visit_alignment({bytes}, [&](auto aligned) {
    launch<zero_empty_kernel<decltype(aligned)::value>>(
        device, bytes.rows * parts, kRowThreads, offsets, bytes, static_cast<uint32_t>(parts));
  });
}

}  // namespace tokenyard::detail
