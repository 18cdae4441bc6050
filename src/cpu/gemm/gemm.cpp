// The grouped GEMM on the host. Threads claim whole tiles as they go, so no sum depends on their
// number. Both operands are widened a stretch of depth at a time.
//
// A weight is never transposed: its values are broadcast, and the vectors run along the rows.
#include <algorithm>
#include <array>
#include <atomic>

#include "core/backend.h"
#include "core/gemm/tile_order.h"
#include "cpu/formats/decode.h"
#include "cpu/gemm/strip.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

using Layout = Activation::Layout;
constexpr int kTileSums = 128;
constexpr int kDepthStep = 64;
constexpr int kStride = simd::kPanelStride;
constexpr int kLines = round_up(kTileSums, simd::kPanelLines);
static_assert(kTileRows == kTileSums && kLines <= kStride);

template <class S>
class TileMultiplier {
 public:
  TileMultiplier(const GemmJob& job, Converter<S> converter)
      : job_(job), converter_(converter), strip_(job.activation, job.width(), converter) {}

  void run(const GemmTile& tile) {
    sums_.fill(0);
    if (job_.epilogue == Epilogue::kWeightGradient) return weight_gradient(tile);
    // The tile's lines are one run of the weight's outputs, or one of gates and one of ups.
    strip_.select(tile.col, kTileSums / job_.sums_per_column());
    const bool has_halves =
        job_.sums_per_column() == 2 && job_.activation.layout == Layout::kHalves;
    const int lines = strip_.count() * job_.sums_per_column();
    const std::array<Run, 2> runs{
        Run{has_halves ? tile.col : int64_t{tile.col} * job_.sums_per_column(), 0,
            has_halves ? lines / 2 : lines},
        Run{int64_t{job_.width()} + tile.col, lines / 2, has_halves ? lines / 2 : 0}};
    for (const Stretch& stretch : {Stretch{job_.rows, job_.gathers, job_.linear, job_.depth()},
                                   Stretch{job_.low_rows, false, job_.low_linear, job_.low_depth()}}) {
      for (int32_t first = 0; first < stretch.depth; first += kDepthStep) {
        const int depth = lesser(stretch.depth - first, kDepthStep);
        widen_rows(stretch, tile, first, depth);
        for (const Run& run : runs) widen_weights(stretch.linear, tile.expert, run, first, depth);
        multiply(lines, tile.end - tile.begin, depth, stretch.linear.transposed);
      }
    }
    for (const Run& run : runs) add_bias(tile, run);
    for (int32_t row = tile.begin; row < tile.end; ++row) finish(tile, row);
  }

 private:
  struct Run {
    int64_t output;
    int line;
    int count;
  };

  struct Stretch {
    const ConstMatrix& rows;
    bool gathers;
    const Linear& linear;
    int32_t depth;
  };

  void multiply(int lines, int width, int depth, bool lines_are_adjacent) {
    converter_.isa.kernels->multiply_panels[sizeof(S) / 8](
        {.scalars = scalars_.data(),
         .line_stride = lines_are_adjacent ? 1 : kDepthStep,
         .depth_stride = lines_are_adjacent ? kStride : 1,
         .vectors = vectors_.data(),
         .sums = sums_.data(),
         .lines = lines,
         .width = width,
         .depth = depth});
  }

  /// Padding reads as zeros.
  void read_row(const ConstMatrix& rows, int32_t source, int64_t col, S* out, int count) const {
    if (source < 0) {
      std::fill_n(out, count, 0);
    } else {
      converter_.read(address_of(rows, source, col), out, count);
    }
  }

  void widen_rows(const Stretch& stretch, const GemmTile& tile, int32_t first, int depth) {
    std::array<S, kDepthStep> values;
    for (int32_t row = tile.begin; row < tile.end; ++row) {
      read_row(stretch.rows, stretch.gathers ? job_.source(row) : row, first, values.data(), depth);
      for (int k = 0; k < depth; ++k) vectors_[k * kStride + row - tile.begin] = values[k];
    }
  }

  /// Some values of a row of the weight, as it is stored.
  void read_weights(const Linear& linear, int32_t expert, int64_t row, int64_t col, S* out, int count) const {
    if (!linear.packed.is_present)
      return converter_.read(address_of(linear.of(expert), row, col), out, count);
    if constexpr (std::is_same_v<S, float>) {
      decode_row(linear.packed, expert, static_cast<int32_t>(row), static_cast<int32_t>(col), count,
                 out);
      if (converter_.dtype == DType::kFloat32) return;
      std::array<uint16_t, kTileSums> rounded;
      converter_.write(out, rounded.data(), count);
      converter_.read(rounded.data(), out, count);
    }
  }

  void widen_weights(const Linear& linear, int32_t expert, const Run& run, int32_t first, int depth) {
    if (linear.transposed) {
      for (int k = 0; run.count > 0 && k < depth; ++k)
        read_weights(linear, expert, first + k, run.output, &scalars_[k * kStride + run.line], run.count);
    } else {
      for (int i = 0; i < run.count; ++i)
        read_weights(linear, expert, run.output + i, first, &scalars_[(run.line + i) * kDepthStep], depth);
    }
  }

  void add_bias(const GemmTile& tile, const Run& run) {
    if (job_.linear.bias.data == nullptr || run.count == 0) return;
    std::array<S, kTileSums> bias;
    converter_.read(address_of(job_.linear.bias, tile.expert, run.output), bias.data(), run.count);
    for (int i = 0; i < run.count; ++i) {
      for (int row = 0; row < kTileRows; ++row) sums_[(run.line + i) * kStride + row] += bias[i];
    }
  }

  void finish(const GemmTile& tile, int32_t row) {
    const auto sum = [&](int line) { return sums_[line * kStride + row - tile.begin]; };
    const int count = strip_.count();
    switch (job_.epilogue) {
      case Epilogue::kLinear: {
        const S weight = job_.is_weighted ? job_.template weight<S>(row) : job_.scale;
        for (int i = 0; i < count; ++i) strip_.gate[i] = sum(i) * weight;
        break;
      }
      case Epilogue::kActivate: {
        const bool is_interleaved = job_.activation.layout == Layout::kInterleaved;
        for (int i = 0; i < count; ++i) {
          strip_.gate[i] = sum(is_interleaved ? 2 * i : i);
          strip_.up[i] = job_.is_gated() ? sum(is_interleaved ? 2 * i + 1 : count + i) : 0;
        }
        if (job_.pre.data != nullptr) strip_.store(job_.pre, row);
        strip_.activate();
        break;
      }
      case Epilogue::kActivateBackward:
        return differentiate(tile, row);
      case Epilogue::kWeightGradient:
        return;
    }
    converter_.write(strip_.gate.data(), address_of(job_.out, row, tile.col), count);
  }

  void differentiate(const GemmTile& tile, int32_t row) {
    const int64_t end = lesser<int64_t>(tile.col + kTileSums, job_.width());
    for (int64_t col = tile.col; col < end; col += kDotColumns) {
      strip_.select(col, kDotColumns);
      S dot = 0;
      if (job_.source(row) < 0) {
        strip_.clear();
      } else {
        strip_.load(job_.pre, row);
        for (int i = 0; i < strip_.count(); ++i)
          strip_.grad[i] = sums_[(col - tile.col + i) * kStride + row - tile.begin];
        dot = strip_.differentiate(job_.template weight<S>(row));
      }
      row_of<S>(job_.dots, row)[col / kDotColumns] = dot;
      strip_.store(job_.grad_pre, row);
      if (job_.out.data != nullptr)
        converter_.write(strip_.grad.data(), address_of(job_.out, row, col), strip_.count());
    }
  }

  /// The vectors run along the rows of `out`, whichever operand that is.
  void weight_gradient(const GemmTile& tile) {
    const bool swaps = job_.transposes_out;
    const int of_rows = static_cast<int>(lesser<int64_t>(job_.rows.cols - tile.row, kTileRows));
    const int of_right = lesser(job_.width() - tile.col, kTileSums);
    const int lines = swaps ? of_right : of_rows;
    const int width = swaps ? of_rows : of_right;
    S* rows = swaps ? vectors_.data() : scalars_.data();
    S* right = swaps ? scalars_.data() : vectors_.data();
    for (int32_t first = tile.begin; first < tile.end; first += kDepthStep) {
      const int depth = lesser(tile.end - first, kDepthStep);
      for (int k = 0; k < depth; ++k) {
        read_row(job_.rows, job_.source(first + k), tile.row, rows + k * kStride, of_rows);
        converter_.read(address_of(job_.right, first + k, tile.col), right + k * kStride, of_right);
      }
      multiply(lines, width, depth, true);
    }
    const Matrix out = job_.out_of(tile.expert);
    for (int i = 0; i < lines; ++i) {
      converter_.write(
          &sums_[i * kStride],
          address_of(out, (swaps ? tile.col : tile.row) + i, swaps ? tile.row : tile.col), width);
    }
  }

  const GemmJob& job_;
  Converter<S> converter_;
  Strip<S> strip_;
  alignas(64) std::array<S, kStride * kDepthStep> scalars_{};
  alignas(64) std::array<S, kStride * kDepthStep> vectors_{};
  alignas(64) std::array<S, kLines * kStride> sums_;
};

}  // namespace
}  // namespace cpu

void backend::gemm(const Cpu& device, const GemmJob& job) {
  const TileOrder order(job, cpu::kTileSums);
  const int64_t count = order.count(job.schedule);
  Matrix all = job.out;
  if (job.out_stride == all.rows * all.stride) all.rows *= job.schedule.num_experts;
  for (const Matrix& out : {all, job.grad_pre.data != nullptr ? job.grad_pre : job.pre})
    cpu::map_pages(device, out);
  std::atomic<int64_t> next = 0;
  cpu::visit_converter(job.dtype(), [&](auto converter) {
    cpu::for_ranges(device, count, cpu::kElementsPerTask, [&](int64_t, int64_t) {
      if (next >= count) return;
      cpu::TileMultiplier multiplier(job, converter);
      for (int64_t index = next++; index < count; index = next++)
        multiplier.run(order.tile(job.schedule, static_cast<uint32_t>(index)));
    });
  });
}

}  // namespace tokenyard::detail
