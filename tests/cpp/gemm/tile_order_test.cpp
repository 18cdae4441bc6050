#include "cuda/gemm/tile_order.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

namespace tokenyard::detail {
namespace {

TEST(TileOrder, CoversEveryTileOnceAndPairsMostOfThem) {
  std::vector<Segment> tiles;
  int32_t begin = 0;
  for (const int32_t rows : {100, 256, 45 * 128 - 3, 700, 21 * 128}) {
    const Segment segment{begin, begin, begin + rows, static_cast<int32_t>(tiles.size())};
    tiles.insert(tiles.end(), segment.tiles(), segment);
    begin += rows;
  }
  GemmJob job = {.epilogue = Epilogue::kLinear,
                 .rows = {},
                 .linear = {{nullptr, DType::kFloat16, 3 * 256 - 8, 64}}};
  auto num_tiles = static_cast<int32_t>(tiles.size());
  job.schedule.num_tiles = &num_tiles;
  job.schedule.tiles = tiles.data();
  const TileOrder order(job, 256, true);
  std::set<std::tuple<int32_t, int32_t>> seen;
  int64_t rows = 0;
  int64_t lone = 0;
  for (uint32_t i = 0; i < order.count(job.schedule); ++i) {
    const GemmTile tile = order.tile(job.schedule, i);
    const GemmTile before = order.tile(job.schedule, i & ~1U);
    EXPECT_TRUE(tile.begin >= tile.expert && tile.begin < tile.end && tile.col < 768);
    seen.emplace(tile.begin, tile.col);
    rows += tile.end - tile.begin;
    lone += tile.expert != before.expert || tile.col != before.col ? 1 : 0;
  }
  EXPECT_EQ(seen.size(), 3 * tiles.size());
  EXPECT_EQ(rows, 3 * begin);
  EXPECT_LE(lone, 8);
}

}  // namespace
}  // namespace tokenyard::detail
