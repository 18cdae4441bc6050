#include "tokenyard/detail/adapters.h"

#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(AdaptersTest);

TEST_P(AdaptersTest, CumsumRunsDownEachColumn) {
  for (const auto [rows, cols] : std::vector<std::array<int64_t, 2>>{
           {0, 4}, {1, 1}, {1025, 8}, {2050, 3}, {300, 70}, {20000, 5}, {3, 200}}) {
    const Table mask = Table::random_ids(DType::kInt32, rows, cols, 0, 2, cols % 2);
    const Table out(DType::kInt32, rows, cols);
    const Table scratch = scratch_of(detail::cumsum_scratch_bytes(device(), rows, cols));
    detail::cumsum_sub_one(device(), mask, out, scratch.bytes());
    std::vector<double> sums(cols, -1);
    EXPECT_TRUE(
        out.holds([&](int64_t row, int64_t col) { return sums[col] += mask.at(row, col); }));
  }
}

TEST_P(AdaptersTest, DestinationsBecomeAPlanThatPicksAndPlacesScores) {
  // Two experts have two rows. Token 0 goes twice to expert 1, and token 1's routes are masked
  // and out of range.
  const auto from = [](std::array<double, 6> values) {
    return Table(DType::kInt32, 2, 3, [&](int64_t j, int64_t t) { return values.at(j * 3 + t); });
  };
  const OwnedPlan plan(3, 2, 2, 4);
  detail::plan_from_destinations(device(), from({1, 0, 1, 1, 1, 0}), from({3, 3, 0, 2, 4, -9}),
                                 plan);
  EXPECT_THAT(plan.rows.to_vector(), testing::ElementsAre(3, 2, -1, -1, 0, -1));
  EXPECT_THAT(plan.sources.to_vector(), testing::ElementsAre(4, -1, 1, 0));

  const Table scores(DType::kFloat16, 3, 2,
                     [](int64_t t, int64_t e) { return static_cast<double>(1 + t * 2 + e); });
  const Table weights(DType::kFloat32, 3, 2);
  const Table placed(DType::kFloat16, 3, 2);
  detail::pick_scores(device(), scores, plan, 2, weights);
  detail::place_scores(device(), weights, plan, 2, placed);
  EXPECT_TRUE(weights.holds(
      [](int64_t t, int64_t j) { return std::array{2, 2, 0, 0, 5, 0}.at(t * 2 + j); }));
  EXPECT_TRUE(placed.holds(
      [](int64_t t, int64_t e) { return std::array{0, 4, 0, 0, 5, 0}.at(t * 2 + e); }));
}

TEST_P(AdaptersTest, ChunksMoveToTheirPlaces) {
  for (const int64_t chunks : {1, 5, 300}) {
    const Table sizes = Table::random_ids(DType::kInt64, chunks, 1, 0, 3000 / chunks);
    const Table order(DType::kInt32, chunks, 1, [&](int64_t i, int64_t) {
      return static_cast<double>((i * 7 + 3) % chunks);
    });
    std::vector<std::vector<int32_t>> tokens(chunks);
    int32_t total = 0;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      while (static_cast<double>(tokens[chunk].size()) < sizes.at(chunk, 0))
        tokens[chunk].push_back(total++);
    }
    const OwnedPlan plan(total, 1, 1, total);
    detail::plan_from_chunks(device(), sizes, order, plan);
    const std::vector<int32_t> sources = plan.sources.to_vector();
    int32_t row = 0;
    for (int64_t place = 0; place < chunks; ++place) {
      for (const int32_t token : tokens[order.at(place, 0)]) {
        ASSERT_EQ(sources[row], token);
        ASSERT_EQ(plan.row(token, 0), row++);
      }
    }
  }
}

TEST_P(AdaptersTest, ChunksThatDisagreeStayInBounds) {
  const auto column = [](std::array<double, 4> values) {
    return Table(DType::kInt64, 4, 1, [&](int64_t i, int64_t) { return values.at(i); });
  };
  const OwnedPlan plan(4, 1, 1, 4);
  detail::plan_from_chunks(device(), column({3, -5, 3, 1e12}), column({2, 9, 1, 3}), plan);
  EXPECT_THAT(plan.sources.to_vector(), testing::ElementsAre(3, -1, -1, -1));
}

}  // namespace
}  // namespace tokenyard::test
