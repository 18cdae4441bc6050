#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TEST(IsaTest, FollowsTheEnvironment) {
  const char* wanted = std::getenv("TOKENYARD_CPU_ISA");
  if (wanted != nullptr) {
    EXPECT_EQ(build_info().cpu_isa, wanted);
  } else {
    EXPECT_THAT(build_info().cpu_isa,
                testing::AnyOf("baseline", "avx2", "avx512", "avx512_bf16", "amx", "neon"));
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

TEST(ThreadsTest, HandAnErrorToTheCaller) {
  const auto body = [](int64_t begin, int64_t) {
    if (begin > 0) throw std::length_error("on a helper");
  };
  EXPECT_THROW(threads(3)(3, 1, body), std::length_error);
}

/// Small integers make every sum exact. Some of each product's elements are worked out by hand.
void expect_exact_products(DType dtype, bool transposed, int64_t rows, int64_t in, int64_t out) {
  const Cpu device{threads(3)};
  const auto integers = [&](int64_t down, int64_t across) {
    return Table::random_ids(dtype, down, across, -2, 3);
  };
  const OwnedPlan plan(device, Table::random_ids(DType::kInt32, rows, 1, 0, 1), 1);
  const Table x = integers(rows, in);
  const Table grad = integers(rows, out);
  const Table weight = transposed ? integers(in, out) : integers(out, in);
  const Table y(dtype, rows, out);
  const Table grad_x(dtype, rows, in);
  const Table grad_weight(dtype, weight.rows(), weight.cols());
  const ExpertLinear linear{weight, in * out, transposed};
  const Table scratch = scratch_of(grouped_linear_scratch_bytes(device, rows, 1, linear));
  grouped_linear(device, x, plan, linear, y, scratch.bytes());
  grouped_linear_backward(device, grad, x, plan, linear, grad_x, {grad_weight, in * out},
                          scratch.bytes());
  const auto at = [&](const Table& table, int64_t o, int64_t i) {
    return transposed ? table.at(i, o) : table.at(o, i);
  };
  const auto sum = [&](int64_t count, auto term) {
    double total = 0;
    for (int64_t k = 0; k < count; ++k) total += term(k);
    return round_to(dtype, total);
  };
  for (int64_t turn = 0; turn < 60; ++turn) {
    const int64_t r = rows - 1 - turn * 37 % rows;
    const int64_t i = in - 1 - turn * 101 % in;
    const int64_t o = out - 1 - turn * 53 % out;
    ASSERT_EQ(y.at(r, o), sum(in, [&](int64_t k) { return x.at(r, k) * at(weight, o, k); }));
    ASSERT_EQ(grad_x.at(r, i),
              sum(out, [&](int64_t k) { return grad.at(r, k) * at(weight, k, i); }));
    ASSERT_EQ(at(grad_weight, o, i),
              sum(rows, [&](int64_t k) { return grad.at(k, o) * x.at(k, i); }));
  }
}

TEST(ProductsTest, AreExactAcrossTilesBlocksAndStepsOfK) {
  for (const DType dtype : kFloats) {
    for (const bool transposed : {false, true}) {
      expect_exact_products(dtype, transposed, 275, 33, 19);
      expect_exact_products(dtype, transposed, 3, 2113, 37);
      expect_exact_products(dtype, transposed, 33, 64, 209);
    }
  }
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
