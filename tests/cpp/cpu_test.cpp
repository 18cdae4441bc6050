#include <atomic>
#include <cstdlib>
#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TEST(IsaTest, FollowsTheEnvironment) {
  const char* wanted = std::getenv("TOKENYARD_CPU_ISA");
  if (wanted != nullptr) {
    EXPECT_EQ(build_info().cpu_isa, wanted);
  } else {
    EXPECT_THAT(build_info().cpu_isa, testing::AnyOf("baseline", "avx2", "avx512", "neon"));
  }
}

TEST(ThreadsTest, CoverEachItemOnceAndRespectTheGrain) {
  for (const auto [count, grain, expected] :
       std::vector<std::array<int, 3>>{{0, 1, 1}, {10, 1, 4}, {10, 5, 2}, {10, 99, 1}}) {
    std::vector<int> visits(count);
    std::atomic<int> ranges = 0;
    threads(4)(count, grain, [&](int64_t begin, int64_t end) {
      ++ranges;
      for (int64_t i = begin; i < end; ++i) ++visits[i];
    });
    EXPECT_THAT(visits, testing::Each(1));
    EXPECT_EQ(ranges, expected);
  }
  EXPECT_THAT([] { threads(-1); }, is_refused("num_threads is -1"));
}

TEST(ThreadsTest, ShareTheColumnsOfASingleToken) {
  const OwnedPlan plan(Cpu{}, Table::random_ids(DType::kInt32, 1, 8, 0, 8), 8);
  const Table x = Table::random(DType::kFloat32, 1, 16384);
  const Table rows(DType::kFloat32, 8, 16384);
  std::vector<int64_t> tasks;
  const Cpu counting{[&](int64_t count, int64_t grain, const RangeBody& body) {
    tasks.push_back(count / grain);
    body(0, count);
  }};
  dispatch(counting, x, plan, rows);
  combine(counting, rows, plan, x);
  EXPECT_THAT(tasks,
              testing::AllOf(testing::SizeIs(testing::Ge(2)), testing::Each(testing::Ge(2))));
}

TEST(ThreadsTest, DoNotChangeADot) {
  const OwnedPlan plan(Cpu{}, Table::random_ids(DType::kInt32, 9, 3, 0, 8), 8);
  const Table grad = Table::random(DType::kFloat32, 9, 9001);
  const Table rows = Table::random(DType::kFloat32, 27, 9001);
  const Table weights = Table::random(DType::kFloat32, 9, 3);
  const Table alone(DType::kFloat64, 9, 3);
  const Table shared(DType::kFloat64, 9, 3);
  combine_backward(Cpu{}, grad, rows, plan, weights, alone);
  combine_backward(Cpu{threads(5)}, grad, rows, plan, weights, shared);
  EXPECT_TRUE(shared.holds([&](int64_t t, int64_t j) { return alone.at(t, j); }));
}

}  // namespace
}  // namespace tokenyard::test
