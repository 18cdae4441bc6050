// These are the accumulators of one tile. As in BLAS, the kernels multiply lines, which must be
// K-major, by a packed panel, whose columns are adjacent. Each form of product is laid out so that
// the weights move least: if they are K-major they are the lines, and are read where they lie.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "cpu/gemm/operand.h"

namespace tokenyard::detail::cpu {

/// A tile's accumulators, its panel and the weights that are being fetched share an L2 cache of 1
/// MB. Both are multiples of every kernel's block of lines, and so is half of the second.
constexpr int kMostTileRows = 192;
constexpr int kMostTileAccumulators = 384;

/// A tile's outputs are one run, or one of gates and one of ups, whose accumulators start half way.
using OutputRuns = std::array<Span, 2>;
constexpr int kSecondRun = kMostTileAccumulators / 2;

/// S is the type of the accumulators, and stands for a word too.
template <class S>
class TileAccumulators {
 public:
  explicit TileAccumulators(const simd::ProductKernels& kernels)
      : kernels_(kernels), buffers_(own_buffers()) {}

  void clear() { has_accumulated_ = false; }

  /// This adds rows times [out, in] weights. The accumulators are then stored by output.
  void add_by_output(const Operand& rows, Span own, const Operand& weight, const OutputRuns& runs,
                     int32_t size_k) {
    is_by_output_ = true;
    // Few rows leave room for a long step, in which the memory serves each weight's row faster.
    const int fitting =
        kPanelWords / static_cast<int>(round_up(own.count, kStrip)) / kSumWords * kSumWords;
    const bool is_staged = weight.is_packed() || !kernels_.stores_words;
    const int step =
        lesser(fitting, is_staged ? kMostStepWords / 2 : kMostStepWords) * kernels_.values_per_word;
    const Span all{0, size_k};
    const int block = kernels_.block_lines;
    for (int64_t first = 0; first < size_k; first += step, has_accumulated_ = true) {
      const Span cols = all.part(first, step);
      pack_transposed(rows, own, cols);
      for (int run = 0; run < 2; ++run) {
        for (int line = 0; line < runs[run].count; line += block) {
          simd::Region upcoming = weight.region(runs[run].part(line + block, block), cols);
          if (upcoming.rows == 0 && run == 0)
            upcoming = weight.region(runs[1].part(0, block), cols);
          if (upcoming.rows == 0)
            upcoming = weight.region(runs[0].part(0, block), all.part(first + step, step));
          multiply(stage(weight, runs[run].part(line, block), cols), own.count, cols.count,
                   (run * kSecondRun + line) * kByOutputStride, upcoming);
        }
      }
    }
  }

  /// This adds rows times [in, out] weights.
  void add_by_row(const Operand& rows, Span own, const Operand& weight, const OutputRuns& runs,
                  int32_t size_k) {
    is_by_output_ = false;
    const int step = kShortStepWords * kernels_.values_per_word;
    const Span all{0, size_k};
    const int block = kernels_.block_lines;
    const auto share = static_cast<int>(ceil_div(step, ceil_div(own.count, block)));
    for (int64_t first = 0; first < size_k; first += step, has_accumulated_ = true) {
      for (int run = 0; run < 2 && runs[run].count > 0; ++run) {
        pack(weight, all.part(first, step), runs[run]);
        const bool has_ups = run == 0 && runs[1].count > 0;
        const Span next = all.part(has_ups ? first : first + step, step);
        for (int line = 0; line < own.count; line += block) {
          multiply(stage(rows, own.part(line, block), all.part(first, step)), runs[run].count,
                   all.part(first, step).count, line * kByRowStride + run * kSecondRun,
                   weight.region(next.part(line / block * share, share), runs[has_ups ? 1 : 0]));
        }
      }
    }
  }

  /// This adds the transpose of some columns of `left` times some of `right`, over their rows
  /// `span_k`.
  void add_outer(const Operand& left, Span lines, const Operand& right, Span cols, Span span_k) {
    is_by_output_ = false;
    const int step = kShortStepWords * kernels_.values_per_word;
    constexpr int kStride = kShortStepWords + kStrip;
    for (int64_t first = 0; first < span_k.count; first += step, has_accumulated_ = true) {
      const Span rows = span_k.part(first, step);
      pack(left, rows, lines);
      for (int line = 0; line < lines.count; line += kStrip) {
        for (int k = 0; k < words(rows.count); k += kStrip) {
          transpose(&buffers_.panel[line / kStrip * strip_stride(rows.count) + k * kStrip], kStrip,
                    &buffers_.lines[line * kStride + k], kStride);
        }
      }
      pack(right, rows, cols);
      for (int line = 0; line < lines.count; line += kernels_.block_lines) {
        multiply({&buffers_.lines[line * kStride], kStride * sizeof(S),
                  lines.part(line, kernels_.block_lines).count},
                 cols.count, rows.count, line * kByRowStride, {});
      }
    }
  }

  /// This calls visit(i, accumulators) for the first `count` rows. It may overwrite them.
  template <class Visit>
  void for_each_row(int count, const OutputRuns& runs, Visit visit) {
    for (int first = 0; first < count; first += kStrip) {
      S* rows = has_accumulated_ && !is_by_output_ ? &buffers_.accumulators[first * kByRowStride]
                                                   : buffers_.lines.data();
      if (!has_accumulated_) std::fill_n(rows, kStrip * kByRowStride, 0);
      for (int run = 0; has_accumulated_ && is_by_output_ && run < 2; ++run) {
        for (int line = run * kSecondRun; line < run * kSecondRun + runs[run].count; line += kStrip)
          transpose(&buffers_.accumulators[line * kByOutputStride + first], kByOutputStride,
                    rows + line, kByRowStride);
      }
      for (int i = first; i < lesser(first + kStrip, count); ++i)
        visit(i, rows + (i - first) * kByRowStride);
    }
  }

 private:
  static constexpr int kStrip = simd::kStrip;
  static constexpr int kSumWords = simd::kSumWords;
  static constexpr int kPanelWords = 64 << 10;
  static constexpr int kMostStepWords = 1024;
  /// This is for a panel as wide as the tile.
  static constexpr int kShortStepWords = 128;
  static constexpr int kMostBlockLines = 32;
  // Strides of a power of two would crowd a few cache sets.
  static constexpr int kByOutputStride = kMostTileRows + kStrip;
  static constexpr int kByRowStride = kMostTileAccumulators + kStrip;
  static constexpr int kLineStride = kMostStepWords + kStrip;

  struct alignas(64) Buffers {
    std::array<S, kPanelWords + kMostTileAccumulators> panel;
    std::array<S, kMostBlockLines * kLineStride> lines;
    std::array<S, kMostTileAccumulators * kByOutputStride> accumulators;
    std::array<std::array<S, kMostStepWords>, 2> dequantized;
    std::array<S, kMostStepWords> zeros;
  };
  static_assert(kMostTileAccumulators * kShortStepWords <= kPanelWords &&
                kMostTileRows * kSumWords <= kPanelWords);
  static_assert(kMostTileRows * (kShortStepWords + kStrip) <= kMostBlockLines * kLineStride);
  static_assert(kMostTileRows * kByRowStride <= kMostTileAccumulators * kByOutputStride);

  /// They are too large for a stack, and the caller's scratch cannot know the number of threads.
  static Buffers& own_buffers() {
    thread_local const auto buffers = std::make_unique<Buffers>();
    return *buffers;
  }

  struct Lines {
    const void* data;
    int64_t stride;  // It counts bytes.
    int count;
  };

  [[nodiscard]] int words(int size_k) const {
    return static_cast<int>(ceil_div(size_k, kernels_.values_per_word));
  }
  [[nodiscard]] int padded_words(int size_k) const {
    return static_cast<int>(round_up(words(size_k), kStrip));
  }
  [[nodiscard]] int strip_stride(int size_k) const { return (padded_words(size_k) + 1) * kStrip; }

  [[nodiscard]] const void* values(const Operand& operand, int64_t row, Span cols,
                                   S* buffer) const {
    const void* values = operand.values(row, cols, buffer);
    return values != nullptr ? values : buffers_.zeros.data();
  }

  /// This says whether this much of a row is a line as it stands.
  [[nodiscard]] bool are_words(Span span_k) const {
    return kernels_.stores_words && span_k.count % (kStrip * kernels_.values_per_word) == 0;
  }

  Lines stage(const Operand& operand, Span rows, Span span_k) {
    if (are_words(span_k) && !operand.is_packed() && !operand.is_gathered() &&
        rows.count == kernels_.block_lines) {
      const simd::Region region = operand.region(rows, span_k);
      return {region.data, region.stride, rows.count};
    }
    const int stride = padded_words(span_k.count) + kStrip;
    for (int i = 0; i < rows.count; ++i) {
      S* line = &buffers_.lines[i * stride];
      const void* own = values(operand, rows.first + i, span_k,
                               are_words(span_k) ? line : buffers_.dequantized[0].data());
      if (own != line) kernels_.to_words(own, span_k.count, line);
    }
    return {buffers_.lines.data(), stride * int64_t{sizeof(S)}, rows.count};
  }

  /// This makes the panel from rows that are its K.
  void pack(const Operand& operand, Span span_k, Span cols) {
    const int per_word = kernels_.values_per_word;
    const int stride = strip_stride(span_k.count);
    for (int k = 0, end = padded_words(span_k.count); k < end; ++k) {
      std::array<const void*, 2> rows{};
      for (int i = 0; i < per_word; ++i) {
        const int row = k * per_word + i;
        rows[i] = row < span_k.count
                      ? values(operand, span_k.first + row, cols, buffers_.dequantized[i].data())
                      : buffers_.zeros.data();
      }
      kernels_.to_strips(rows.data(), cols.count, &buffers_.panel[k * kStrip], stride);
    }
  }

  /// This makes the panel from rows that are its columns. They are not packed.
  void pack_transposed(const Operand& operand, Span rows, Span span_k) {
    for (int first = 0; first < rows.count; first += kStrip) {
      std::array<const void*, kStrip> lines;
      lines.fill(buffers_.zeros.data());
      for (int i = 0; i < rows.part(first, kStrip).count; ++i) {
        lines[i] = values(operand, rows.first + first + i, span_k, nullptr);
        if (are_words(span_k)) continue;
        kernels_.to_words(lines[i], span_k.count, &buffers_.lines[i * kLineStride]);
        lines[i] = &buffers_.lines[i * kLineStride];
      }
      kernels_.transpose(lines.data(), padded_words(span_k.count),
                         &buffers_.panel[first / kStrip * strip_stride(span_k.count)], kStrip);
    }
  }

  /// This transposes a square as wide as a strip.
  void transpose(const S* in, int stride, S* out, int out_stride) const {
    std::array<const void*, kStrip> lines;
    for (int i = 0; i < kStrip; ++i) lines[i] = in + i * stride;
    kernels_.transpose(lines.data(), kStrip, out, out_stride);
  }

  void multiply(const Lines& lines, int width, int size_k, int first_accumulator,
                const simd::Region& upcoming) {
    kernels_.multiply_panel({.lines = lines.data,
                             .line_bytes = lines.stride,
                             .count = lines.count,
                             .panel = buffers_.panel.data(),
                             .strip_stride = strip_stride(size_k),
                             .width = width,
                             .size_k = words(size_k),
                             .accumulators = &buffers_.accumulators[first_accumulator],
                             .accumulator_stride = is_by_output_ ? kByOutputStride : kByRowStride,
                             .accumulates = has_accumulated_,
                             .upcoming = upcoming});
  }

  const simd::ProductKernels& kernels_;
  Buffers& buffers_;
  bool has_accumulated_ = false;
  bool is_by_output_ = false;
};

}  // namespace tokenyard::detail::cpu
