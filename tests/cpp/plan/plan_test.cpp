#include <algorithm>
#include <cmath>
#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(PlanTest);

/// These are each expert's slots, in the order in which they get rows.
std::vector<std::vector<int32_t>> queues_of(const Table& ids, int64_t num_experts,
                                            Priority priority) {
  std::vector<std::vector<int32_t>> queues(num_experts);
  for (int64_t i = 0; i < ids.rows() * ids.cols(); ++i) {
    const bool by_choice = priority == Priority::kChoice;
    const int64_t token = by_choice ? i % ids.rows() : i / ids.cols();
    const int64_t choice = by_choice ? i / ids.rows() : i % ids.cols();
    const auto id = static_cast<int64_t>(ids.at(token, choice));
    if (id >= 0 && id < num_experts)
      queues[id].push_back(static_cast<int32_t>(token * ids.cols() + choice));
  }
  return queues;
}

void expect_right_plan(const Device& device, const Table& ids, int64_t num_experts,
                       const PlanOptions& options) {
  SCOPED_TRACE(testing::Message() << ids.rows() << " x " << ids.cols() << " ids, " << num_experts
                                  << " experts, capacity " << options.capacity.value_or(-1));
  const OwnedPlan got(device, ids, num_experts, options);
  std::vector<int32_t> rows(ids.rows() * ids.cols(), -1);
  std::vector<int32_t> sources(got.num_rows(), -1);
  std::vector<int32_t> counts;
  std::vector<int32_t> demand;
  std::vector<int32_t> offsets = {0};
  for (const std::vector<int32_t>& queue : queues_of(ids, num_experts, options.priority)) {
    const int64_t room = options.capacity.value_or(std::ssize(queue));
    demand.push_back(static_cast<int32_t>(queue.size()));
    counts.push_back(static_cast<int32_t>(std::min(room, std::ssize(queue))));
    for (int32_t place = 0; place < counts.back(); ++place) {
      rows[queue[place]] = offsets.back() + place;
      sources.at(offsets.back() + place) = queue[place];
    }
    const int64_t padding = (options.align - room % options.align) % options.align;
    offsets.push_back(static_cast<int32_t>(offsets.back() + room + padding));
  }
  EXPECT_EQ(got.rows.to_vector(), rows);
  EXPECT_EQ(got.sources.to_vector(), sources);
  EXPECT_EQ(got.counts.to_vector(), counts);
  EXPECT_EQ(got.offsets.to_vector(), offsets);
  EXPECT_EQ(got.demand.to_vector(), demand);
}

TEST_P(PlanTest, SortsStablyAtEverySizeAndOption) {
  const std::vector<PlanOptions> all_options = {
      {},
      {.align = 16},
      {.capacity = 0},
      {.capacity = 5, .priority = Priority::kChoice, .align = 4}};
  for (const auto [tokens, k, experts] : std::vector<std::array<int64_t, 3>>{{0, 2, 8},
                                                                             {3, 0, 2},
                                                                             {1, 1, 1},
                                                                             {33, 4, 60},
                                                                             {128, 8, 1024},
                                                                             {1025, 1, 8},
                                                                             {700, 3, 288},
                                                                             {600, 2, 1025}}) {
    for (const PlanOptions& options : all_options) {
      expect_right_plan(device(), Table::random_ids(DType::kInt32, tokens, k, -1, experts + 1),
                        experts, options);
    }
  }
}

TEST_P(PlanTest, HandlesManyTilesAndTheMostExperts) {
  expect_right_plan(device(), Table::random_ids(DType::kInt64, 5000, 8, 0, 64, 1), 64, {});
  expect_right_plan(device(), Table::random_ids(DType::kInt32, 12700, 8, 0, 4), 4,
                    {});  // long ones
  expect_right_plan(device(), Table::random_ids(DType::kInt32, 1500, 8, 0, 1000), 1000, {});
  expect_right_plan(device(), Table::random_ids(DType::kInt64, 900, 2, -9, 70000), 65536, {});
}

TEST_P(PlanTest, ScratchForABatchServesASmallerOne) {
  for (int64_t tokens = 1; tokens < 30000; ++tokens) {
    ASSERT_LE(plan_scratch_bytes(device(), tokens, 8, 128),
              plan_scratch_bytes(device(), tokens + 1, 8, 128))
        << tokens;
  }
}

TEST_P(PlanTest, PutsEverySlotOnOneExpert) {
  expect_right_plan(device(), Table::random_ids(DType::kInt32, 1500, 2, 6, 7), 9, {.align = 8});
}

TEST_P(PlanTest, PadsAFewSlotsToALargeCapacity) {
  expect_right_plan(device(), Table::random_ids(DType::kInt32, 4, 2, 0, 8), 8, {.capacity = 5000});
}

TEST_P(PlanTest, ComparesIdsAtFullWidth) {
  const std::array values = {1.0, 0x1p32 + 1, -0x1p32 + 1, 0x1p31};
  const Table ids(DType::kInt64, 1, 4, [&](int64_t, int64_t col) { return values.at(col); });
  EXPECT_THAT(OwnedPlan(device(), ids, 4).rows.to_vector(), testing::ElementsAre(0, -1, -1, -1));
}

void expect_same(const OwnedPlan& a, const OwnedPlan& b) {
  for (const auto array :
       {&OwnedPlan::rows, &OwnedPlan::sources, &OwnedPlan::counts, &OwnedPlan::offsets}) {
    EXPECT_EQ((a.*array).to_vector(), (b.*array).to_vector());
  }
}

/// `ids` is [T, 2], among four experts.
void expect_highest_kept(const Device& device, const Table& ids,
                         const std::vector<int64_t>& capacities) {
  const std::array<double, 8> common = {NAN, -INFINITY, -1, -0.0, 0, 1, 1 + 0x1p-40, INFINITY};
  const Table picks = Table::random_ids(DType::kInt32, ids.rows(), 2, 0, 12);
  const Table rare = Table::random(DType::kFloat64, ids.rows(), 2);
  for (const DType dtype : {DType::kBFloat16, DType::kFloat64}) {
    const Table priorities(
        dtype, ids.rows(), 2,
        [&](int64_t t, int64_t j) {
          return picks.at(t, j) < 8 ? common.at(static_cast<size_t>(picks.at(t, j)))
                                    : rare.at(t, j);
        },
        1);
    const auto comes_first = [&](int32_t a, int32_t b) {
      const double first = priorities.at(a / 2, a % 2);
      const double second = priorities.at(b / 2, b % 2);
      return first > second || (std::isnan(second) && !std::isnan(first));
    };
    for (const int64_t capacity : capacities) {
      Table kept(DType::kInt32, ids.rows(), 2, [](int64_t, int64_t) { return -1; });
      for (std::vector<int32_t> queue : queues_of(ids, 4, Priority::kToken)) {
        std::ranges::stable_sort(queue, comes_first);
        queue.resize(std::min(capacity, std::ssize(queue)));
        for (const int32_t slot : queue) kept.set(slot / 2, slot % 2, ids.at(slot / 2, slot % 2));
      }
      const OwnedPlan got(device, ids, 4,
                          {.capacity = capacity, .align = 4, .priorities = priorities});
      expect_same(got, OwnedPlan(Cpu{}, kept, 4, {.capacity = capacity, .align = 4}));
      EXPECT_EQ(got.demand.to_vector(), OwnedPlan(Cpu{}, ids, 4).demand.to_vector());
    }
  }
}

TEST_P(PlanTest, KeepsTheHighestPrioritiesInTokenOrder) {
  expect_highest_kept(device(), Table::random_ids(DType::kInt32, 900, 2, -1, 3),
                      {0, 1, 55, 230, 430, 2000});
}

TEST_P(PlanTest, KeepsThemAmongBusyExpertsToo) {
  const Table picks = Table::random_ids(DType::kInt32, 6000, 2, 0, 20);
  const Table ids(DType::kInt32, 6000, 2, [&](int64_t t, int64_t j) {
    const double pick = picks.at(t, j);
    return pick < 3 ? pick - 1 : pick < 12 ? 2 : 3;
  });
  expect_highest_kept(device(), ids, {0, 2200, 5000});
}

TEST_P(PlanTest, AMaskIsAPlanWithAChoiceForEachExpert) {
  for (const auto [tokens, experts] :
       std::vector<std::array<int64_t, 2>>{{0, 3}, {1, 1}, {70, 13}, {2100, 40}}) {
    const Table picks = Table::random_ids(DType::kInt32, tokens, experts, 0, 5);
    const Table ids(DType::kInt32, tokens, experts, [&](int64_t t, int64_t e) {
      return picks.at(t, e) == 0 ? static_cast<double>(e) : -1;
    });
    const Table priorities = Table::random(DType::kFloat32, tokens, experts);
    const std::vector<std::pair<DType, PlanOptions>> cases = {
        {DType::kByte, {.align = 8}},
        {DType::kFloat16, {.capacity = 9}},
        {DType::kInt64, {.capacity = 5, .priorities = priorities}}};
    for (const auto& [dtype, options] : cases) {
      const Table mask(
          dtype, tokens, experts,
          [&](int64_t t, int64_t e) { return picks.at(t, e) == 0 ? 2 : -0.0; }, 1);
      const OwnedPlan expected(Cpu{}, ids, experts, options);
      const auto num_rows = options.capacity ? std::nullopt : std::optional(expected.num_rows());
      expect_same(OwnedPlan::from_mask(device(), mask, num_rows, options), expected);
    }
  }
}

TEST_P(PlanTest, AMaskDropsWhatLiesBeyondItsRows) {
  const OwnedPlan got =
      OwnedPlan::from_mask(device(), Table::random_ids(DType::kByte, 3, 3, 1, 2), 6, {.align = 2});
  EXPECT_THAT(got.rows.to_vector(), testing::ElementsAre(0, 4, -1, 1, 5, -1, 2, -1, -1));
  EXPECT_THAT(got.sources.to_vector(), testing::ElementsAre(0, 3, 6, -1, 1, 4));
  EXPECT_THAT(got.offsets.to_vector(), testing::ElementsAre(0, 4, 6, 6));
  EXPECT_THAT(got.counts.to_vector(), testing::ElementsAre(3, 2, 0));
  EXPECT_THAT(got.demand.to_vector(), testing::ElementsAre(3, 3, 3));
}

TEST_P(PlanTest, NamesMisuse) {
  const Table ids = Table::random_ids(DType::kInt32, 2000, 2, 0, 4);
  const OwnedPlan out(2000, 2, 4, 4000);
  EXPECT_THAT([] { plan_num_rows(4, 2, 0); }, is_refused("num_experts is 0"));
  EXPECT_THAT([] { plan_num_rows(4, 2, 65537); }, is_refused("must be 1 to 65536"));
  EXPECT_THAT([] { plan_num_rows(1 << 30, 2, 4); }, is_refused("number of slots"));
  EXPECT_THAT([] { plan_num_rows(4, 2, 4, {.capacity = 1 << 29}); }, is_refused("number of rows"));
  EXPECT_THAT([] { plan_num_rows(4, 2, 4, {.align = 0}); }, is_refused("align is 0"));
  EXPECT_THAT([&] { plan(device(), ids, 4, out, {}); }, is_refused("scratch has 0 bytes"));
  EXPECT_THAT([&] { plan(device(), ids, 5, out, {}); }, is_refused("plan.counts has 4 elements"));
  EXPECT_THAT([&] { plan(device(), Table(DType::kFloat32, 2000, 2), 4, out, {}); },
              is_refused("expert_ids has dtype float32"));
}

}  // namespace
}  // namespace tokenyard::test
