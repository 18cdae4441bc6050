// This is the grouped GEMM on the host. Threads claim whole tiles as they go, and the order of a
// sum depends on neither their number nor the tile's size.
#include <algorithm>
#include <array>

#include "core/backend.h"
#include "cpu/gemm/strip.h"
#include "cpu/gemm/tile_accumulators.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

using Layout = Activation::Layout;

/// With fewer tiles, they are made narrower, so that many threads have work.
constexpr int64_t kWantedTiles = 64;
constexpr int kFewestAccumulators = 64;
static_assert(kFewestAccumulators % kDotColumns == 0);

struct Tile {
  int32_t expert;
  Span rows;        // These are the plan's.
  Span cols;        // These are the result's.
  Span lines = {};  // These belong to a weight's gradient.
};

class Tiles {
 public:
  explicit Tiles(const GemmJob& job)
      : job_(job),
        is_for_weights_(job.epilogue == Epilogue::kWeightGradient),
        width_(is_for_weights_ ? job.out.cols : job.width()),
        per_expert_(ceil_div(job.out.rows, kMostTileRows)),
        down_(is_for_weights_ ? job.schedule.num_experts * per_expert_ : *job.schedule.num_tiles) {
    for (const int accumulators :
         {kMostTileAccumulators, kMostTileAccumulators / 2, kFewestAccumulators}) {
      columns_ = accumulators / job.accumulators_per_column();
      tiles_n_ = ceil_div(width_, columns_);
      if (count() >= kWantedTiles) break;
    }
  }

  [[nodiscard]] int64_t count() const { return down_ * tiles_n_; }

  /// Some tiles of the first three forms have no rows.
  [[nodiscard]] Tile at(int64_t index) const {
    const int64_t tile_m = index / tiles_n_;
    const Span cols = Span{0, static_cast<int>(width_)}.part(index % tiles_n_ * columns_, columns_);
    const Segment& segment = is_for_weights_ ? job_.schedule.longest_first[tile_m / per_expert_]
                                             : job_.schedule.tiles[tile_m];
    const Span rows{segment.begin, segment.end - segment.begin};
    if (is_for_weights_) {
      const Span lines{0, static_cast<int>(job_.out.rows)};
      return {segment.expert, rows, cols,
              lines.part(tile_m % per_expert_ * kMostTileRows, kMostTileRows)};
    }
    // The schedule's tiles are shorter than these, so there are enough to share the rows evenly.
    static_assert(kTileRows <= kMostTileRows);
    const int64_t height =
        round_up(ceil_div(rows.count, ceil_div(rows.count, kMostTileRows)), simd::kStrip);
    return {segment.expert,
            rows.part((tile_m - segment.first_tile) * height, static_cast<int>(height)), cols};
  }

 private:
  const GemmJob& job_;
  bool is_for_weights_;
  int64_t width_;
  int64_t per_expert_;
  int64_t down_;
  int64_t tiles_n_ = 0;
  int columns_ = 0;
};

template <class S>
class TileMultiplier {
 public:
  TileMultiplier(const GemmJob& job, Converter<S> converter)
      : job_(job),
        converter_(converter),
        accumulators_(converter.isa.products(job.dtype())),
        rows_(job.rows, job.gathers ? job.schedule.tokens : nullptr),
        strip_(job.activation, job.width(), converter) {}

  void run(const Tile& tile) {
    accumulators_.clear();
    if (job_.epilogue == Epilogue::kWeightGradient) return weight_gradient(tile);
    if (tile.rows.count == 0) return;
    const OutputRuns runs = outputs_of(tile.cols);
    add(tile, runs, rows_, job_.linear, job_.size_k());
    add(tile, runs, Operand(job_.low_rows, nullptr), job_.low_linear, job_.low_size_k());
    const bool has_bias = job_.linear.bias.data != nullptr;
    for (int run = 0; has_bias && run < 2 && runs[run].count > 0; ++run) {
      converter_.read(address_of(job_.linear.bias, tile.expert, runs[run].first),
                      &bias_[run * kSecondRun], runs[run].count);
    }
    accumulators_.for_each_row(tile.rows.count, runs, [&](int i, S* accumulators) {
      for (int run = 0; has_bias && run < 2; ++run) {
        for (int j = run * kSecondRun; j < run * kSecondRun + runs[run].count; ++j)
          accumulators[j] += bias_[j];
      }
      finish(static_cast<int32_t>(tile.rows.first + i), tile.cols, accumulators);
    });
  }

 private:
  static_assert(Strip<S>::kColumns >= kMostTileAccumulators);

  [[nodiscard]] OutputRuns outputs_of(Span cols) const {
    const GatedTile tile = job_.outputs_of(static_cast<int32_t>(cols.first),
                                           cols.count * job_.accumulators_per_column());
    if (tile.layout != Layout::kHalves) return {Span{tile.output(0), tile.gate_place(tile.size)}};
    return {Span{tile.output(0), tile.size}, Span{tile.output(tile.size), tile.size}};
  }

  void add(const Tile& tile, const OutputRuns& runs, const Operand& rows, const Linear& linear,
           int32_t size_k) {
    if (size_k == 0) return;
    const Operand weight(converter_.isa, linear, tile.expert);
    linear.transposed ? accumulators_.add_by_row(rows, tile.rows, weight, runs, size_k)
                      : accumulators_.add_by_output(rows, tile.rows, weight, runs, size_k);
  }

  void finish(int32_t row, Span cols, S* accumulators) {
    switch (job_.epilogue) {
      case Epilogue::kLinear: {
        const S weight = job_.is_weighted ? job_.template weight<S>(row) : job_.scale;
        if (weight != 1)
          std::transform(accumulators, accumulators + cols.count, accumulators,
                         [&](S sum) { return sum * weight; });
        return converter_.write(accumulators, address_of(job_.out, row, cols.first), cols.count);
      }
      case Epilogue::kActivate:
        return activate(row, cols, accumulators);
      case Epilogue::kActivateBackward:
        return differentiate(row, cols, accumulators);
      case Epilogue::kWeightGradient:
        return;
    }
  }

  void activate(int32_t row, Span cols, const S* accumulators) {
    strip_.select(cols.first, cols.count);
    if (job_.activation.layout == Layout::kInterleaved) {
      for (int i = 0; i < cols.count; ++i) {
        strip_.gate[i] = accumulators[2 * i];
        strip_.up[i] = accumulators[2 * i + 1];
      }
    } else {
      std::copy_n(accumulators, cols.count, strip_.gate.data());
      if (job_.is_gated()) std::copy_n(accumulators + kSecondRun, cols.count, strip_.up.data());
    }
    if (job_.pre.data != nullptr) strip_.store(job_.pre, row);
    strip_.activate();
    converter_.write(strip_.gate.data(), address_of(job_.out, row, cols.first), cols.count);
  }

  void differentiate(int32_t row, Span cols, const S* accumulators) {
    const bool is_padding = job_.source(row) < 0;
    strip_.select(cols.first, cols.count);
    if (is_padding) {
      strip_.clear();
    } else {
      strip_.load(job_.pre, row);
      std::copy_n(accumulators, cols.count, strip_.grad.data());
    }
    S* dots = row_of<S>(job_.dots, row) + cols.first / kDotColumns;
    for (int done = 0; done < cols.count; done += kDotColumns) {
      *dots++ =
          is_padding ? 0 : strip_.differentiate(job_.template weight<S>(row), done, kDotColumns);
    }
    strip_.store(job_.grad_pre, row);
    if (job_.out.data != nullptr)
      converter_.write(strip_.grad.data(), address_of(job_.out, row, cols.first), cols.count);
  }

  /// The lines are the rows of `out`, whichever operand that is.
  void weight_gradient(const Tile& tile) {
    const Operand right(job_.right, nullptr);
    const bool swaps = job_.transposes_out;
    accumulators_.add_outer(swaps ? right : rows_, tile.lines, swaps ? rows_ : right, tile.cols,
                            tile.rows);
    const Matrix out = job_.out_of(tile.expert);
    accumulators_.for_each_row(tile.lines.count, {tile.cols}, [&](int i, const S* accumulators) {
      converter_.write(accumulators, address_of(out, tile.lines.first + i, tile.cols.first),
                       tile.cols.count);
    });
  }

  const GemmJob& job_;
  Converter<S> converter_;
  TileAccumulators<S> accumulators_;
  Operand rows_;
  Strip<S> strip_;
  std::array<S, kMostTileAccumulators> bias_{};
};

}  // namespace
}  // namespace cpu

void backend::gemm(const Cpu& device, const GemmJob& job, Kernel kernel) {
  if (kernel != Kernel::kCpuGemm) lacks_form(kernel);
  const cpu::Tiles tiles(job);
  Matrix all = job.out;
  if (job.out_stride == all.rows * all.stride) all.rows *= job.schedule.num_experts;
  for (const Matrix& out : {all, job.grad_pre.data != nullptr ? job.grad_pre : job.pre})
    cpu::map_pages(device, out);
  cpu::visit_converter(job.dtype(), [&](auto converter) {
    cpu::for_claimed(device, tiles.count(), cpu::kElementsPerTask, [&] {
      return [&, multiplier = cpu::TileMultiplier(job, converter)](int64_t index) mutable {
        multiplier.run(tiles.at(index));
      };
    });
  });
}

}  // namespace tokenyard::detail
