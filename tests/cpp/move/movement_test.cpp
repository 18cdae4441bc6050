#include <cmath>
#include <limits>
#include <vector>

#include "core/common.h"
#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(MovementTest);

struct Case {
  int64_t tokens;
  int64_t k;
  int64_t hidden;
  int64_t skew = 0;
};

/// Between them these reach each width of vector, tail, batch of rows and split of a row.
constexpr std::array<Case, 11> kCases = {{{0, 2, 8},
                                          {3, 0, 8},
                                          {3, 2, 0},
                                          {9, 1, 1},
                                          {37, 2, 8},
                                          {11, 3, 129},
                                          {5, 9, 64, 1},
                                          {6, 5, 200, 8},
                                          {3, 2, 4168},
                                          {2, 4, 2051},
                                          {4, 70, 40}}};

/// Calls check(dtype, case, plan) for plans with skipped slots, dropped slots and padding.
template <class Check>
void for_each_case(const Device& device, Check check) {
  for (const Case& c : kCases) {
    const OwnedPlan plan(device, Table::random_ids(DType::kInt32, c.tokens, c.k, -1, 4), 4,
                         {.capacity = c.tokens * c.k / 5 + 1, .align = 2});
    for (const DType dtype : kFloats) check(dtype, c, plan);
  }
  const OwnedPlan few(device, Table::random_ids(DType::kInt32, 40, 1, -1, 3), 4, {.capacity = 3});
  check(DType::kFloat32, Case{40, 1, 5}, few);  // most tokens stay behind
  for (const Case& c : {Case{5, 600, 24}, Case{3, 40, 2056}, Case{4, 16, 19, 1}}) {  // sparse ones
    const Table picks = Table::random_ids(DType::kInt32, c.tokens, c.k, 0, 8);
    const Table mask(DType::kByte, c.tokens, c.k,
                     [&](int64_t t, int64_t e) { return t > 0 && picks.at(t, e) == 0; });
    const OwnedPlan plan = OwnedPlan::from_mask(device, mask, c.tokens * c.k / 6);
    for (const DType dtype : {DType::kBFloat16, DType::kFloat64}) check(dtype, c, plan);
  }
}

/// Random rows, with NaN in the padding.
Table poisoned_rows(DType dtype, const Case& c, const OwnedPlan& plan) {
  Table rows = Table::random(dtype, plan.num_rows(), c.hidden, c.skew);
  for (int64_t row = 0; row < rows.rows(); ++row) {
    for (int64_t col = 0; plan.source(row) < 0 && col < c.hidden; ++col) rows.set(row, col, NAN);
  }
  return rows;
}

/// Random weights, with NaN for the slots that have no row.
Table poisoned_weights(DType dtype, const Case& c, const OwnedPlan& plan) {
  const Table values = Table::random(dtype, c.tokens, c.k);
  return {dtype, c.tokens, c.k,
          [&](int64_t t, int64_t j) { return plan.row(t, j) < 0 ? NAN : values.at(t, j); }, c.skew};
}

Table::Values dispatched(const Table& x, const OwnedPlan& plan, const Table* weights) {
  return [&x, &plan, weights](int64_t row, int64_t col) -> double {
    const int64_t slot = plan.source(row);
    const int64_t k = plan.rows.cols();
    if (slot < 0) return 0;
    if (weights == nullptr) return x.at(slot / k, col);
    return RunningSum(x.dtype()).add(weights->at(slot / k, slot % k), x.at(slot / k, col));
  };
}

Table::Values combined(const Table& rows, const OwnedPlan& plan, const Table* weights,
                       const Table* add) {
  return [&rows, &plan, weights, add](int64_t token, int64_t col) -> double {
    RunningSum sum(rows.dtype());
    for (int64_t choice = 0; choice < plan.rows.cols(); ++choice) {
      const int64_t row = plan.row(token, choice);
      if (row >= 0) sum.add(weights != nullptr ? weights->at(token, choice) : 1, rows.at(row, col));
    }
    return add != nullptr ? sum.add(1, add->at(token, col)) : sum;
  };
}

TEST_P(MovementTest, DispatchScalesRowsAndZeroesPadding) {
  for_each_case(device(), [](DType dtype, const Case& c, const OwnedPlan& plan) {
    const Table x = Table::random(dtype, c.tokens, c.hidden, c.skew);
    const Table weights = poisoned_weights(DType::kBFloat16, c, plan);
    const Table plain(dtype, plan.num_rows(), c.hidden);
    const Table scaled(dtype, plan.num_rows(), c.hidden, c.skew);
    dispatch(device(), x, plan, plain);
    dispatch(device(), x, plan, scaled, weights);
    EXPECT_TRUE(plain.holds(dispatched(x, plan, nullptr)));
    EXPECT_TRUE(scaled.holds(dispatched(x, plan, &weights)));
  });
}

TEST_P(MovementTest, DispatchMovesBytesAndIntegers) {
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 7, 2, 0, 3), 3, {.align = 4});
  for (const DType dtype : {DType::kByte, DType::kInt32, DType::kInt64}) {
    for (const int64_t hidden : {3, 48, 61}) {
      const Table x = Table::random_ids(dtype, 7, hidden, 0, 256);
      const Table rows(dtype, plan.num_rows(), hidden);
      dispatch(device(), x, plan, rows);
      EXPECT_TRUE(rows.holds(dispatched(x, plan, nullptr)));
    }
  }
}

TEST_P(MovementTest, CombineSumsInChoiceOrderAndRoundsOnce) {
  for_each_case(device(), [](DType dtype, const Case& c, const OwnedPlan& plan) {
    const Table rows = poisoned_rows(dtype, c, plan);
    const Table weights = poisoned_weights(DType::kFloat32, c, plan);
    const Table add =
        Table::random(c.k % 2 == 0 ? dtype : DType::kFloat32, c.tokens, c.hidden, c.skew);
    const Table plain(dtype, c.tokens, c.hidden);
    const Table full(dtype, c.tokens, c.hidden, c.skew);
    combine(device(), rows, plan, plain);
    combine(device(), rows, plan, full, weights, add);
    EXPECT_TRUE(plain.holds(combined(rows, plan, nullptr, nullptr)));
    EXPECT_TRUE(full.holds(combined(rows, plan, &weights, &add)));
  });
}

TEST_P(MovementTest, CombineBackwardGivesBothGradients) {
  for_each_case(device(), [](DType dtype, const Case& c, const OwnedPlan& plan) {
    const Table grad = Table::random(dtype, c.tokens, c.hidden, c.skew);
    const Table rows = poisoned_rows(dtype, c, plan);
    const Table weights = poisoned_weights(DType::kFloat32, c, plan);
    const Table grad_rows(dtype, plan.num_rows(), c.hidden);
    const Table grad_weights(DType::kFloat64, c.tokens, c.k);
    const Table alone(DType::kFloat64, c.tokens, c.k, 1);
    combine_backward(device(), grad, rows, plan, weights, grad_weights, grad_rows);
    combine_backward(device(), grad, rows, plan, weights, alone);
    EXPECT_TRUE(grad_rows.holds(dispatched(grad, plan, &weights)));
    const auto dots = [&](int64_t t, int64_t j) {
      return plan.row(t, j) < 0 ? 0 : dot(grad, t, rows, plan.row(t, j));
    };
    EXPECT_TRUE(grad_weights.holds(dots, dtype == DType::kFloat64 ? 1e-12 : 2e-5));
    EXPECT_TRUE(alone.holds(dots, dtype == DType::kFloat64 ? 1e-12 : 2e-5));
  });
}

/// Columns [first, first + count) of a table.
Matrix window(const Table& table, int64_t first, int64_t count) {
  const Matrix whole = table;
  return {detail::address_of(whole, 0, first), whole.dtype, whole.rows, count, whole.stride};
}

TEST_P(MovementTest, RowsAtEveryAlignmentIgnoreAndSpareTheirNeighbours) {
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 9, 2, 0, 3), 3, {.align = 4});
  const Table weights = Table::random(DType::kFloat32, 9, 2);
  // Widths at which one more vector starts another strip, team or block. Odd strides give each
  // row another alignment.
  for (const int64_t hidden : {2, 8, 16, 127, 136, 512, 1024, 2048}) {
    const int64_t stride = (hidden + 2) | 1;
    const auto framed = [&](double frame, const Table::Values& inside) -> Table::Values {
      return [=](int64_t row, int64_t col) {
        return col >= 1 && col <= hidden ? inside(row, col - 1) : frame;
      };
    };
    const Table x = Table::random(DType::kBFloat16, 9, hidden);
    const Table rows(x.dtype(), plan.num_rows(), hidden, dispatched(x, plan, nullptr));
    const Table x_in(x.dtype(), 9, stride, framed(NAN, [&](auto t, auto c) { return x.at(t, c); }));
    const Table rows_in(x.dtype(), rows.rows(), stride, framed(NAN, dispatched(x, plan, nullptr)));
    const Table x_out(x.dtype(), 9, stride, [](auto, auto) { return 7; });
    const Table rows_out(x.dtype(), rows.rows(), stride, [](auto, auto) { return 7; });
    const Table dots(DType::kFloat32, 9, 2);
    combine(device(), window(rows_in, 1, hidden), plan, window(x_out, 1, hidden), weights);
    combine_backward(device(), window(x_in, 1, hidden), window(rows_in, 1, hidden), plan, weights,
                     dots, window(rows_out, 1, hidden));
    EXPECT_TRUE(x_out.holds(framed(7, combined(rows, plan, &weights, nullptr)))) << hidden;
    EXPECT_TRUE(rows_out.holds(framed(7, dispatched(x, plan, &weights)))) << hidden;
    const auto squares = [&](int64_t token, int64_t) { return dot(x, token, x, token); };
    EXPECT_TRUE(dots.holds(squares, 1e-6 * static_cast<double>(hidden))) << hidden;
  }
}

TEST_P(MovementTest, LargeBatchesTakeTheirOwnPaths) {
  const Table x = Table::random(DType::kFloat32, 530, 264);
  for (const int64_t k : {1, 2, 5, 6}) {
    const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 530, k, 0, 8), 8);
    const Table rows(DType::kFloat32, plan.num_rows(), 264);
    const Table out(DType::kFloat32, 530, 264);
    dispatch(device(), x, plan, rows);
    combine(device(), rows, plan, out);
    EXPECT_TRUE(rows.holds(dispatched(x, plan, nullptr)));
    EXPECT_TRUE(out.holds(combined(rows, plan, nullptr, nullptr)));
  }
}

TEST_P(MovementTest, WritesOutputsLargerThanTheCache) {
  if (std::holds_alternative<Cuda>(device())) GTEST_SKIP() << "only the CPU has such a path";
  constexpr int64_t kHidden = 4099;  // so that rows start at every offset in a cache line
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 33, 2, 0, 2), 2,
                       {.capacity = 2100});
  const Table x = Table::random(DType::kBFloat16, 33, kHidden);
  const Table weights = Table::random(DType::kFloat32, 33, 2);
  const Table rows(DType::kBFloat16, plan.num_rows(), kHidden);
  dispatch(device(), x, plan, rows);
  EXPECT_TRUE(rows.holds(dispatched(x, plan, nullptr)));
  dispatch(device(), x, plan, rows, weights);
  EXPECT_TRUE(rows.holds(dispatched(x, plan, &weights)));
  combine(device(), rows, plan, x);
  EXPECT_TRUE(x.holds(combined(rows, plan, nullptr, nullptr)));
}

/// Every 16-bit pattern, so NaN, infinities and subnormals too, times weights that make ties,
/// overflow and underflow.
TEST_P(MovementTest, RoundsEveryHalfPrecisionValueToNearestEven) {
  const std::array scales = {1.0, 1.5, 0.5, 0x1.004p0, 0x1.01p-3, 0x1p-12, 3e4};
  const auto count = std::ssize(scales);
  const OwnedPlan plan(device(), Table(DType::kInt32, count, 1, [](int64_t, int64_t) { return 0; }),
                       1);
  const Table weights(DType::kFloat32, count, 1, [&](int64_t t, int64_t) { return scales.at(t); });
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Table patterns(dtype, count, 65536);
    auto* bits = reinterpret_cast<uint16_t*>(patterns.bytes().data());
    for (int64_t i = 0; i < count * 65536; ++i) bits[i] = static_cast<uint16_t>(i);
    const Table spread(dtype, count, 65536);
    const Table reduced(dtype, count, 65536);
    dispatch(device(), patterns, plan, spread, weights);
    combine(device(), patterns, plan, reduced, weights);
    EXPECT_TRUE(spread.holds(dispatched(patterns, plan, &weights)));
    EXPECT_TRUE(reduced.holds(combined(patterns, plan, &weights, nullptr)));
  }
}

TEST_P(MovementTest, KeepsSpecialSinglePrecisionValues) {
  using Limits = std::numeric_limits<float>;
  const std::array<double, 7> values = {
      NAN, INFINITY, -INFINITY, Limits::max(), Limits::min(), Limits::denorm_min(), 1};
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 1, 2, 0, 1), 1);
  const Table rows(DType::kFloat32, 2, 147,
                   [&](int64_t r, int64_t c) { return values.at((r == 0 ? c : c / 7) % 7); });
  const Table weights(DType::kFloat32, 1, 2,
                      [](int64_t, int64_t j) { return j == 0 ? 0.75 : 1.5; });
  const Table out(DType::kFloat32, 1, 147);
  combine(device(), rows, plan, out, weights);
  EXPECT_TRUE(out.holds(combined(rows, plan, &weights, nullptr)));
}

TEST_P(MovementTest, AHandMadePlanReachesNothingOutOfBounds) {
  OwnedPlan plan(2, 2, 1, 3);
  std::ranges::copy(std::array{3, INT32_MIN, 1, INT32_MAX}, plan.rows.integers().begin());
  std::ranges::copy(std::array{4, 2, 0}, plan.sources.integers().begin());
  const Table x = Table::random(DType::kFloat32, 2, 8);
  const Table rows(DType::kFloat32, 3, 8);
  const Table out(DType::kFloat32, 2, 8);
  dispatch(device(), x, plan, rows);
  combine(device(), rows, plan, out);
  const auto only_second = [&](int64_t row, int64_t col) { return row == 1 ? x.at(1, col) : 0; };
  EXPECT_TRUE(rows.holds(only_second));
  EXPECT_TRUE(out.holds(only_second));
}

TEST_P(MovementTest, NamesMisuse) {
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 4, 2, 0, 4), 4);
  const Table x(DType::kFloat32, 4, 8);
  const Table rows(DType::kFloat32, 8, 8);
  const Matrix start_of_rows(rows.bytes().data(), DType::kFloat32, 4, 8);
  const Matrix misaligned(rows.bytes().data() + 1, DType::kFloat32, 4, 8);
  EXPECT_THAT([&] { dispatch(device(), rows, plan, rows); }, is_refused("x has shape [8, 8]"));
  EXPECT_THAT([&] { dispatch(device(), misaligned, plan, rows); }, is_refused("x is not aligned"));
  EXPECT_THAT([&] { dispatch(device(), {nullptr, DType::kFloat32, 4, 8}, plan, rows); },
              is_refused("its data is null"));
  EXPECT_THAT([&] { combine(device(), rows, plan, x, x); },
              is_refused("combine: weights has shape [4, 8], but must be [4, 2]"));
  EXPECT_THAT([&] { combine(device(), rows, plan, start_of_rows); },
              is_refused("out overlaps rows"));
  EXPECT_THAT([&] { combine(device(), rows, plan, Table(DType::kFloat16, 4, 8)); },
              is_refused("out has dtype float16, but must be float32"));
}

}  // namespace
}  // namespace tokenyard::test
