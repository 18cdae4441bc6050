// The order in which a GEMM's tiles are numbered, so that those in flight together share operands.
#pragma once

#include <cstdint>

#include "core/gemm/job.h"

namespace tokenyard::detail {

struct GemmTile {
  int32_t expert;
  /// The tile's rows. For a weight's gradient, all the expert's, which are the depth.
  int32_t begin;
  int32_t end;
  /// For a weight's gradient, the first column of `rows`.
  int32_t row;
  /// The first column of the result.
  int32_t col;
};

/// An expert's tiles go in bands of rows, down each column of a band and then on to the next. A
/// hundred tiles in flight then read about as much of each operand, however large the expert.
class TileOrder {
 public:
  /// `sums` is the width of a kernel's tile. With `in_pairs`, tiles 2i and 2i + 1 have one depth,
  /// and one column wherever they can.
  TileOrder(const GemmJob& job, int sums, bool in_pairs = false)
      : tile_width_(sums / job.sums_per_column()),
        across_(static_cast<uint32_t>(ceil_div(job.width(), tile_width_))),
        in_pairs_(in_pairs) {
    if (job.epilogue != Epilogue::kWeightGradient) return;
    down_ = static_cast<uint32_t>(ceil_div(job.rows.cols, kTileRows));
    per_expert_ = static_cast<uint32_t>(round_up(int64_t{down_} * across_, in_pairs ? 2 : 1));
  }

  /// What the host knows of count(). The caller must see that it is below 2^31.
  [[nodiscard]] int64_t most(const Schedule& schedule) const {
    return down_ > 0 ? int64_t{per_expert_} * schedule.num_experts
                     : int64_t{across_} * schedule.most_tiles;
  }

  [[nodiscard]] TOKENYARD_INLINE uint32_t count(const Schedule& schedule) const {
    return down_ > 0 ? per_expert_ * schedule.num_experts : across_ * *schedule.num_tiles;
  }

  /// The segment of tile `index`, which is below count().
  [[nodiscard]] TOKENYARD_INLINE Segment segment(const Schedule& schedule, uint32_t index) const {
    return down_ > 0 ? schedule.longest_first[index / per_expert_]
                     : schedule.tiles[index / across_];
  }

  /// A tile that only fills up a pair lies below the result.
  [[nodiscard]] TOKENYARD_INLINE GemmTile tile(const Segment& segment, uint32_t index) const {
    if (down_ > 0) {
      const uint32_t own = index % per_expert_;
      const Place at = own < down_ * across_ ? place(own, down_) : Place{down_, across_ - 1};
      return {segment.expert, segment.begin, segment.end, static_cast<int32_t>(at.down * kTileRows),
              static_cast<int32_t>(at.across * tile_width_)};
    }
    const uint32_t down = segment.tiles();
    const uint32_t start = segment.first_tile * across_;
    uint32_t own = index - start;
    // After an odd number of tiles, the expert's last goes first, so that the rest pair up.
    if (in_pairs_ && start % 2 == 1) own = (own > 0 ? own : down * across_) - 1;
    const Place at = place(own, down);
    const auto begin = static_cast<int32_t>(segment.begin + at.down * kTileRows);
    return {segment.expert, begin, begin + lesser(segment.end - begin, kTileRows), 0,
            static_cast<int32_t>(at.across * tile_width_)};
  }

  [[nodiscard]] TOKENYARD_INLINE GemmTile tile(const Schedule& schedule, uint32_t index) const {
    return tile(segment(schedule, index), index);
  }

 private:
  /// At a depth of 4,096, this many rows of tiles take 20 MB of L2.
  static constexpr uint32_t kMostBand = 20;

  struct Place {
    uint32_t down;
    uint32_t across;
  };

  [[nodiscard]] TOKENYARD_INLINE Place place(uint32_t index, uint32_t down) const {
    if (down <= kMostBand) return {index % down, index / down};
    const uint32_t bands = (down + kMostBand - 1) / kMostBand;
    const uint32_t height = (down + 2 * bands - 1) / (2 * bands) * 2;
    const uint32_t top = index / (height * across_) * height;
    const uint32_t own_height = lesser(height, down - top);
    const uint32_t own = index - top * across_;
    return {top + own % own_height, own / own_height};
  }

  int tile_width_;
  uint32_t across_;
  bool in_pairs_;
  uint32_t down_ = 0;  // these two are for a weight's gradient
  uint32_t per_expert_ = 0;
};

}  // namespace tokenyard::detail
