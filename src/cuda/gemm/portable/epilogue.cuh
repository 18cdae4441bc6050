// A warp finishes its accumulators a subtile at a time. They pass through shared memory, so that
// each lane gets a Span of one row, and reads and writes whole vectors.
#pragma once

#include <cstdint>

#include "cuda/common/words.cuh"
#include "cuda/gemm/portable/warp_tile.cuh"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/span.cuh"
#include "cuda/gemm/tile_order.h"

namespace tokenyard::detail::cuda::portable {

static_assert(kWarpColumns == kDotColumns);

/// The spare columns put the rows that are written together in different banks.
template <class T>
using Subtile = Sum<T>[kSubtileRows][kWarpColumns + 8];

/// The weight's outputs from the tile's column `line` on. With halves, a warp has 32 gates and then
/// their ups.
__device__ inline ColumnRun outputs_of_line(const GemmJob& job, const GemmTile& tile, int line) {
  const int32_t first =
      tile.col + line / kWarpColumns * kWarpColumns / job.accumulators_per_column();
  const GatedTile own = job.outputs_of(first, kWarpColumns);
  return {own.output(line % kWarpColumns), own.outputs_left(line % kWarpColumns)};
}

/// The epilogue needs these facts of the tile's rows. They are read while the products run.
template <class T>
struct RowFacts {
  Sum<T> weights[kTileRows];
  bool is_live[kTileRows];

  __device__ void load(const GemmJob& job, const GemmTile& tile, int columns) {
    const bool is_backward = job.epilogue == Epilogue::kActivateBackward;
    const int32_t row = tile.begin + static_cast<int32_t>(threadIdx.x);
    if (threadIdx.x >= kTileRows || row >= tile.end) return;
    weights[threadIdx.x] = job.is_weighted || is_backward ? job.weight<Sum<T>>(row) : job.scale;
    if (!is_backward) return;
    is_live[threadIdx.x] = job.source(row) >= 0;
    const GatedTile pre{job.activation.layout, job.width(), tile.col, columns};
    for (int run = 0; run < 2; ++run) {
      for (int col = 0; col < pre.run_length(run); col += 128 / sizeof(T))
        prefetch_to_l2(row_of<T>(job.pre, row) + pre.output(run * columns) + col);
    }
  }
};

template <class T>
class SubtileEpilogue {
 public:
  __device__ SubtileEpilogue(const GemmJob& job, const Subtile<T>& subtile)
      : job_(job), subtile_(subtile) {}

  /// This stores the subtile's first `rows` rows as they are, from (row, col) of `out` on.
  __device__ void store(const Matrix& out, int64_t row, int64_t col, int rows) const {
    col += lane() % 8 * kSpan;
#pragma unroll 2
    for (int r = lane() / 8; r < rows; r += 4)
      accumulators(r, lane() % 8 * kSpan).store(row_of<T>(out, row + r) + col, out.cols - col);
  }

  /// This does the same where `out` is stored with its columns as rows.
  __device__ void store_transposed(const Matrix& out, int64_t row, int64_t col, int rows) const {
    const int r = lane() % kSubtileRows;
    const int64_t cols = r < rows ? lesser<int64_t>(out.rows - col, kWarpColumns) : 0;
    for (int c = lane() / kSubtileRows; c < cols; c += kWarp / kSubtileRows)
      row_of<T>(out, col + c)[row + r] = narrow<T>(subtile_[r][c]);
  }

  /// `first` is the subtile's first row in the tile, and `line` its first column.
  template <bool kIsLinear>
  __device__ void finish(const GemmTile& tile, const RowFacts<T>& facts, int first,
                         int line) const {
    const int rows = lesser(tile.end - tile.begin - first, kSubtileRows);
    const int32_t row = tile.begin + first;
    const int64_t col = tile.col + line / job_.accumulators_per_column();
    switch (kIsLinear ? Epilogue::kLinear : job_.epilogue) {
      case Epilogue::kLinear:
        return scale(tile.expert, row, rows, col, facts.weights + first);
      case Epilogue::kActivate:
        return activate(tile.expert, row, rows, col);
      case Epilogue::kActivateBackward:
        return differentiate(row, rows, col, facts.weights + first, facts.is_live + first);
      case Epilogue::kWeightGradient:
        return;
    }
  }

 private:
  [[nodiscard]] __device__ Span<T> accumulators(int row, int col) const {
    Span<T> span;
    constexpr int kPerLoad = kPerVector<Sum<T>>;
#pragma unroll
    for (int i = 0; i < kSpan; i += kPerLoad) {
      const uint4 vector = *reinterpret_cast<const uint4*>(&subtile_[row][col + i]);
      memcpy(span.values + i, &vector, kVectorBytes);
    }
    return span;
  }

  __device__ void scale(int32_t expert, int32_t row, int rows, int64_t col,
                        const Sum<T>* weights) const {
    col += lane() % 8 * kSpan;
    const ConstMatrix& biases = job_.linear.bias;
    const int64_t count = job_.out.cols - col;
    const auto bias =
        biases.data != nullptr ? Span<T>::load(row_of<T>(biases, expert) + col, count) : Span<T>();
#pragma unroll 2
    for (int r = lane() / 8; r < rows; r += 4) {
      Span<T> out = accumulators(r, lane() % 8 * kSpan);
      out.add(bias);
      out.scale(weights[r]);
      out.store(row_of<T>(job_.out, row + r) + col, count);
    }
  }

  __device__ void activate(int32_t expert, int32_t row, int rows, int64_t col) const {
    const Activation::Layout layout = job_.activation.layout;
    const FormulasFor<T> formulas(job_.activation);
    const int lanes = job_.is_gated() ? 4 : 8;  // So many lanes share a row.
    const int own = (lane() & (lanes - 1)) * kSpan;
    const GatedTile in_subtile{layout, lanes * kSpan, own, kSpan};
    const GatedTile columns{layout, job_.width(), static_cast<int32_t>(col) + own, kSpan};
    const ConstMatrix& biases = job_.linear.bias;
    const auto bias = biases.data != nullptr ? PreSpans<T>::load(row_of<T>(biases, expert), columns)
                                             : PreSpans<T>();
#pragma unroll 1
    for (int r = job_.is_gated() ? lane() / 4 : lane() / 8; r < rows; r += kWarp / lanes) {
      PreSpans<T> pre{{accumulators(r, in_subtile.output(0)),
                       accumulators(r, in_subtile.output(job_.is_gated() ? kSpan : 0))}};
      pre.runs[0].add(bias.runs[0]);
      pre.runs[1].add(bias.runs[1]);
      if (job_.pre.data != nullptr) pre.store(row_of<T>(job_.pre, row + r), columns);
      pre.activated(formulas, layout)
          .store(row_of<T>(job_.out, row + r) + col + own, job_.width() - col - own);
    }
  }

  __device__ void differentiate(int32_t row, int rows, int64_t col, const Sum<T>* weights,
                                const bool* is_live) const {
    const Activation::Layout layout = job_.activation.layout;
    const FormulasFor<T> formulas(job_.activation);
    const int own = lane() % 8 * kSpan;
    const int64_t count = job_.width() - col - own;
    const GatedTile columns{layout, job_.width(), static_cast<int32_t>(col) + own, kSpan};
#pragma unroll 1
    for (int top = 0; top < rows && col < job_.width(); top += 4) {
      const int r = top + lane() / 8;
      PreSpans<T> pre;
      Span<T> grad;
      Sum<T> dot = 0;
      if (r < rows && is_live[r]) {
        pre = PreSpans<T>::load(row_of<T>(job_.pre, row + r), columns);
        grad = accumulators(r, own);
        dot = pre.differentiate(formulas, layout, grad, weights[r], count);
      }
#pragma unroll
      for (int mask = 1; mask < 8; mask *= 2) dot += shuffle_xor(dot, mask);
      if (r >= rows) continue;
      if (own == 0) row_of<Sum<T>>(job_.dots, row + r)[col / kDotColumns] = dot;
      pre.store(row_of<T>(job_.grad_pre, row + r), columns);
      if (job_.out.data != nullptr) grad.store(row_of<T>(job_.out, row + r) + col + own, count);
    }
  }

  const GemmJob& job_;
  const Subtile<T>& subtile_;
};

}  // namespace tokenyard::detail::cuda::portable
