// A warp finishes its accumulators in registers. Each lane has Spans of its rows, so it reads and
// writes whole vectors.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/choice/choice.h"
#include "cuda/gemm/portable/config.cuh"
#include "cuda/gemm/portable/tiles.cuh"
#include "cuda/gemm/quick_math.cuh"

namespace tokenyard::detail::cuda::portable {

static_assert(kQuadPlaces == kDotColumns);

/// Most jobs have only whole, aligned Spans, and no activation but SwiGLU in halves. Their epilogue
/// is unrolled and has no branches, which matters because the tensor cores wait for it.
inline bool has_plain_epilogue(const GemmJob& job) {
  const bool activates =
      job.epilogue == Epilogue::kActivate || job.epilogue == Epilogue::kActivateBackward;
  return job.width() % kSpan == 0 && is_aligned(job.out, job.out_stride) && is_aligned(job.pre) &&
         is_aligned(job.grad_pre) &&
         (!activates || (job.activation.layout == Activation::Layout::kHalves &&
                         FormulasFor<float>(job.activation).is_swiglu()));
}

template <class T>
struct OnlySwiglu : FormulasFor<T> {
  using FormulasFor<T>::FormulasFor;

  template <class Visit>
  __device__ __forceinline__ void visit_kind(Visit visit) const {
    visit(typename FormulasFor<T>::Swiglu{});
  }
};

template <class C>
class WarpEpilogue {
 public:
  /// Make this before the tile's products, which hide its loads.
  __device__ WarpEpilogue(const GemmJob& job, const GemmTile& tile) : job_(job), tile_(tile) {
    const int32_t row = tile.begin + static_cast<int32_t>(threadIdx.x % kTileRows);
    if (C::kIsGradient || row >= tile.end) return;
    weight_ = job.is_weighted || is_backward() ? job.weight<Sum<T>>(row) : job.scale;
    if (!is_backward()) return;
    source_ = job.source(row);
    prefetch_pre(row);
  }

  [[nodiscard]] __device__ int rows() const {
    if (!C::kIsGradient) return tile_.end - tile_.begin;
    return static_cast<int>(lesser<int64_t>(job_.rows.cols - tile_.row, kTileRows));
  }

  /// The whole block must call this.
  __device__ __forceinline__ void run(typename C::Sums& sums, bool is_plain) const {
    if constexpr (!C::kIsGradient) share_facts_of_rows();
    if constexpr (C::kAligned && sizeof(T) == 2) {
      if (is_plain) return finish<true>(sums);
    }
    finish<false>(sums);
  }

 private:
  using T = typename C::T;
  using Shape = typename C::Shape;
  using Sums = typename C::Sums;
  using Couple = typename Sums::Couple;
  template <bool kIsPlain>
  using FormulasOf = std::conditional_t<kIsPlain, OnlySwiglu<T>, FormulasFor<T>>;
  static constexpr auto kHalves = Activation::Layout::kHalves;

  [[nodiscard]] __device__ bool is_backward() const {
    return !C::kIsNarrow && !C::kActivates && job_.epilogue == Epilogue::kActivateBackward;
  }

  __device__ void prefetch_pre(int32_t row) const {
    const GatedTile pre{job_.activation.layout, job_.width(), tile_.col, Shape::kColumns};
    for (int run = static_cast<int>(threadIdx.x / kTileRows); run < 2;
         run += Shape::kThreads / kTileRows) {
      for (int col = 0; col < pre.run_length(run); col += 128 / sizeof(T))
        prefetch_to_l2(row_of<T>(job_.pre, row) + pre.output(run * Shape::kColumns) + col);
    }
  }

  __device__ __forceinline__ void share_facts_of_rows() const {
    if (threadIdx.x < kTileRows) {
      C::shared().weights[threadIdx.x] = weight_;
      C::shared().is_padding[threadIdx.x] = source_ < 0;
    }
    __syncthreads();
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void finish(Sums& sums) const {
    if constexpr (C::kIsGradient) {
      store_gradient<kIsPlain>(sums);
    } else if (C::kIsNarrow || (C::kScales && job_.epilogue == Epilogue::kLinear)) {
      scale<kIsPlain>(sums);
    } else if constexpr (C::kActivates) {
      activate<kIsPlain>(sums);
    } else {
      differentiate<kIsPlain>(sums);
    }
  }

  [[nodiscard]] __device__ Span<T> bias(const ColumnRun& outputs) const {
    const ConstMatrix& biases = job_.linear.bias;
    if (biases.data == nullptr) return {};
    return Span<T>::load(row_of<T>(biases, tile_.expert) + outputs.first, outputs.count);
  }

  /// This stores a Span in one of the tile's rows of a matrix.
  template <bool kIsPlain>
  __device__ __forceinline__ void store(const Span<T>& span, const Matrix& to, int row,
                                        const ColumnRun& columns) const {
    if (row < rows() && columns.count > 0)
      span.template store<kIsPlain>(row_of<T>(to, tile_.begin + row) + columns.first,
                                    columns.count);
  }

  [[nodiscard]] __device__ ColumnRun columns_from(int32_t col) const {
    return {col, job_.width() - col};
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void store_gradient(Sums& sums) const {
    const Matrix out = job_.out_of(tile_.expert);
    sums.template for_each_couple<kIsPlain>(rows(), [&](int couple, const Couple& spans) {
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        const int64_t row = tile_.row + Sums::row(couple, s);
        const int64_t col = tile_.col + Sums::place(s);
        if (Sums::row(couple, s) >= rows()) continue;
        if (C::kIsNarrow && job_.transposes_out) {
#pragma unroll
          for (int i = 0; i < kSpan; ++i) {
            if (col + i < out.rows) row_of<T>(out, col + i)[row] = narrow<T>(spans[s].values[i]);
          }
        } else if (col < out.cols) {
          spans[s].template store<kIsPlain>(row_of<T>(out, row) + col, out.cols - col);
        }
      }
    });
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void scale(Sums& sums) const {
    const auto columns = [&](int s) {
      const int64_t col = tile_.col + Sums::place(s);
      return ColumnRun{col, job_.out.cols - col};
    };
    const Couple biases = {bias(columns(0)), bias(columns(1))};
    sums.template for_each_couple<kIsPlain>(rows(), [&](int couple, Couple& spans) {
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        spans[s].add(biases[s]);
        spans[s].scale(C::shared().weights[Sums::row(couple, s)]);
        store<kIsPlain>(spans[s], job_.out, Sums::row(couple, s), columns(s));
      }
    });
  }

  template <bool kIsPlain>
  __device__ __forceinline__ void activate(Sums& sums) const {
    const FormulasOf<kIsPlain> formulas(job_.activation);
    const auto outputs = [&](int s) { return outputs_at<C>(job_, tile_, Sums::place(s)); };
    const ColumnRun own[] = {outputs(0), outputs(1)};
    const Couple biases = {bias(own[0]), bias(own[1])};
    const bool is_gated = kIsPlain || job_.is_gated();
    sums.template for_each_couple<kIsPlain>(rows(), [&](int couple, Couple& spans) {
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        spans[s].add(biases[s]);
        if (job_.pre.data != nullptr)
          store<kIsPlain>(spans[s], job_.pre, Sums::row(couple, s), own[s]);
      }
      // Each of two neighbouring lanes then has both Spans of one row.
#pragma unroll
      for (int i = 0; !Sums::kIsWide && is_gated && i < kSpan; ++i)
        swap_across(1, spans[0].values[i], spans[1].values[i]);
      // Without a gate, each Span is activated by itself.
#pragma unroll 1
      for (int s = 0; s < (is_gated ? 1 : 2); ++s, spans[0] = spans[1]) {
        const PreSpans<T> pre{{spans[0], spans[1]}};
        const int32_t col =
            is_gated ? gated_column<C>(tile_, Sums::place(0)) : tile_.col + Sums::place(s);
        store<kIsPlain>(pre.activated(formulas, kIsPlain ? kHalves : job_.activation.layout),
                        job_.out, Sums::row(couple, is_gated ? lane() % 2 : s), columns_from(col));
      }
    });
  }

  /// Each Span's loads start while the one before is worked on.
  template <bool kIsPlain>
  __device__ __forceinline__ void differentiate(Sums& sums) const {
    const Activation::Layout layout = kIsPlain ? kHalves : job_.activation.layout;
    const FormulasOf<kIsPlain> formulas(job_.activation);
    const auto columns = [&](int s) {
      return GatedTile{layout, job_.width(), tile_.col + Sums::place(s), kSpan};
    };
    const auto load = [&](int couple, int s) {
      const int32_t row = tile_.begin + lesser(Sums::row(couple, s), rows() - 1);
      GatedTile own = columns(s);
      if (kIsPlain) own.first = lesser<int64_t>(own.first, job_.width() - kSpan);
      return StoredPre<T>::template load<kIsPlain>(row_of<T>(job_.pre, row), own);
    };
    StoredPre<T> pending = load(0, 0);
    sums.template for_each_couple<false>(rows(), [&](int couple, Couple& grads) {
#pragma unroll
      for (int s = 0; s < 2; ++s) {
        PreSpans<T> pre = pending.widened();
        pending = load(couple + s, 1 - s);
        const int row = Sums::row(couple, s);
        const ColumnRun own = columns_from(columns(s).first);
        Sum<T> dot = 0;
        if (C::shared().is_padding[row]) {
          pre = {};
          grads[s] = {};
        } else {
          dot = pre.differentiate(formulas, layout, grads[s], C::shared().weights[row], own.count);
        }
        dot = sum_of_lanes(dot, 4);
        if (row >= rows() || own.count <= 0) continue;
        pre.template store<kIsPlain>(row_of<T>(job_.grad_pre, tile_.begin + row), columns(s));
        if (job_.out.data != nullptr) store<kIsPlain>(grads[s], job_.out, row, own);
        if (lane() % 4 == 0)
          row_of<Sum<T>>(job_.dots, tile_.begin + row)[own.first / kDotColumns] = dot;
      }
    });
  }

  const GemmJob& job_;
  GemmTile tile_;
  // These are facts of one of the tile's rows.
  Sum<T> weight_ = 0;
  int32_t source_ = -1;
};

}  // namespace tokenyard::detail::cuda::portable
