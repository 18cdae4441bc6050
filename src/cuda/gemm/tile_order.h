// A GEMM's tiles are numbered so that those in flight together share operands.
#pragma once

#include <cstdint>

#include "core/gemm/job.h"

namespace tokenyard::detail {

struct GemmTile {
  int32_t expert;
  /// These are the tile's rows. For a weight's gradient they are all the expert's, and make up K.
  int32_t begin;
  int32_t end;
  /// For a weight's gradient, this is the first column of `rows`.
  int32_t row;
  /// This is the first column of the result.
  int32_t col;
};

/// An expert's tiles go in bands of rows, down each column of a band and then on to the next. A
/// hundred tiles in flight then read about as much of each operand, however large the expert.
class TileOrder {
 public:
  /// `accumulators` is the width of a kernel's tile. With `in_pairs`, tiles 2i and 2i + 1 have the
  /// same K, and the same column wherever they can.
  TileOrder(const GemmJob& job, int accumulators, bool in_pairs = false)
      : tile_width_(accumulators / job.accumulators_per_column()),
        tiles_n_(static_cast<uint32_t>(ceil_div(job.width(), tile_width_))),
        in_pairs_(in_pairs) {
    if (job.epilogue != Epilogue::kWeightGradient) return;
    tiles_m_ = static_cast<uint32_t>(ceil_div(job.rows.cols, kTileRows));
    per_expert_ = static_cast<uint32_t>(round_up(int64_t{tiles_m_} * tiles_n_, in_pairs ? 2 : 1));
  }

  /// This is what the host knows of count(). The caller must see that it is below 2^31.
  [[nodiscard]] int64_t most(const Schedule& schedule) const {
    return tiles_m_ > 0 ? int64_t{per_expert_} * schedule.num_experts
                        : int64_t{tiles_n_} * schedule.most_tiles;
  }

  [[nodiscard]] TOKENYARD_INLINE uint32_t count(const Schedule& schedule) const {
    return tiles_m_ > 0 ? per_expert_ * schedule.num_experts : tiles_n_ * *schedule.num_tiles;
  }

  /// This is the segment of tile `index`, which is below count().
  [[nodiscard]] TOKENYARD_INLINE Segment segment(const Schedule& schedule, uint32_t index) const {
    return tiles_m_ > 0 ? schedule.longest_first[index / per_expert_]
                        : schedule.tiles[index / tiles_n_];
  }

  /// A tile that only fills up a pair lies below the result.
  [[nodiscard]] TOKENYARD_INLINE GemmTile tile(const Segment& segment, uint32_t index) const {
    if (tiles_m_ > 0) {
      const uint32_t own = index % per_expert_;
      const Place at =
          own < tiles_m_ * tiles_n_ ? place(own, tiles_m_) : Place{tiles_m_, tiles_n_ - 1};
      return {segment.expert, segment.begin, segment.end,
              static_cast<int32_t>(at.tile_m * kTileRows),
              static_cast<int32_t>(at.tile_n * tile_width_)};
    }
    const uint32_t tile_m = segment.tiles();
    const uint32_t start = segment.first_tile * tiles_n_;
    uint32_t own = index - start;
    // After an odd number of tiles, the expert's last goes first, so that the rest pair up.
    if (in_pairs_ && start % 2 == 1) own = (own > 0 ? own : tile_m * tiles_n_) - 1;
    const Place at = place(own, tile_m);
    const auto begin = static_cast<int32_t>(segment.begin + at.tile_m * kTileRows);
    return {segment.expert, begin, begin + lesser(segment.end - begin, kTileRows), 0,
            static_cast<int32_t>(at.tile_n * tile_width_)};
  }

  [[nodiscard]] TOKENYARD_INLINE GemmTile tile(const Schedule& schedule, uint32_t index) const {
    return tile(segment(schedule, index), index);
  }

 private:
  /// At K = 4,096, this many rows of tiles take 20 MB of L2.
  static constexpr uint32_t kMostBand = 20;

  struct Place {
    uint32_t tile_m;
    uint32_t tile_n;
  };

  [[nodiscard]] TOKENYARD_INLINE Place place(uint32_t index, uint32_t tile_m) const {
    if (tile_m <= kMostBand) return {index % tile_m, index / tile_m};
    const uint32_t bands = (tile_m + kMostBand - 1) / kMostBand;
    const uint32_t height = (tile_m + 2 * bands - 1) / (2 * bands) * 2;
    const uint32_t top = index / (height * tiles_n_) * height;
    const uint32_t own_height = lesser(height, tile_m - top);
    const uint32_t own = index - top * tiles_n_;
    return {top + own % own_height, own / own_height};
  }

  int tile_width_;
  uint32_t tiles_n_;
  bool in_pairs_;
  uint32_t tiles_m_ = 0;  // These two serve a weight's gradient.
  uint32_t per_expert_ = 0;
};

}  // namespace tokenyard::detail
