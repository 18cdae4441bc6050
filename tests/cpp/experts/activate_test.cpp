#include "tokenyard/detail/activate.h"

#include <vector>

#include "support/activation.h"
#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(ActivateTest);

void expect_right_activation(const Device& device, const Activation& activation, DType dtype,
                             int64_t width) {
  const OwnedPlan plan(device, Table::random_ids(DType::kInt32, 3, 2, -1, 2), 2, {.capacity = 3});
  const int64_t up_width = up_width_of(activation, width);
  const Table experts(DType::kInt32, 1, 6, [](int64_t, int64_t row) { return row < 3 ? 0 : 1; });
  const Table pre = Table::random(dtype, 6, up_width);
  const Table bias = Table::random(dtype, 2, up_width);
  const Table grad = Table::random(dtype, 6, width);
  const Table weights = Table::random(DType::kFloat32, 3, 2);
  const Table out(dtype, 6, width);
  const Table scaled(dtype, 6, width);
  const Table grad_pre(dtype, 6, up_width);
  const Table grad_weights(DType::kFloat64, 3, 2);
  const detail::RowBias row_bias{bias, experts.integers()};
  detail::activate(device, pre, plan, activation, row_bias, out);
  detail::activate_backward(device, grad, pre, plan, weights, activation, row_bias,
                            {grad_pre, grad_weights, scaled});

  // Column `moved` of the pre-activation is raised by `step`.
  const auto value = [&](int64_t row, int64_t col, int64_t moved = 0, double step = 0) {
    const auto input = [&](int64_t c) {
      return pre.at(row, c) + bias.at(row / 3, c) + (c == moved ? step : 0);
    };
    return plan.source(row) < 0 ? 0 : activated(activation, width, col, input);
  };
  const auto weight = [&](int64_t row) {
    return plan.source(row) < 0 ? 0 : weights.at(plan.source(row) / 2, plan.source(row) % 2);
  };
  const double tolerance = dtype < DType::kFloat32 ? 0.04 : 3e-6;
  EXPECT_TRUE(out.holds([&](int64_t row, int64_t col) { return value(row, col); }, tolerance));
  EXPECT_TRUE(scaled.holds([&](int64_t row, int64_t col) { return weight(row) * value(row, col); },
                           tolerance));
  const auto slope = [&](int64_t row, int64_t moved) {
    const int64_t col =
        activation.layout == Activation::Layout::kInterleaved ? moved / 2 : moved % width;
    return weight(row) * grad.at(row, col) *
           (value(row, col, moved, 0) - value(row, col, moved, -1e-8)) / 1e-8;
  };
  EXPECT_TRUE(grad_pre.holds(slope, tolerance));
  const auto dots = [&](int64_t token, int64_t choice) {
    const int64_t row = plan.row(token, choice);
    double total = 0;
    for (int64_t col = 0; row >= 0 && col < width; ++col)
      total += grad.at(row, col) * value(row, col);
    return total;
  };
  EXPECT_TRUE(grad_weights.holds(dots, 3e-5));
}

TEST_P(ActivateTest, ActivatesAndDifferentiatesEveryKindAndLayout) {
  size_t turn = 0;
  for (const Activation& activation : every_activation()) {
    for (const int64_t width : {11, 1048})
      expect_right_activation(device(), activation, kFloats.at((turn + width) % 4), width);
    ++turn;
  }
}

TEST_P(ActivateTest, ZeroesOnlyEmptyExperts) {
  const Table offsets(DType::kInt32, 1, 4, [](int64_t, int64_t e) { return e < 2 ? 0 : 5; });
  for (const int64_t size : {7, 4096}) {
    const Table per_expert(DType::kBFloat16, 3, size, [](int64_t, int64_t) { return 1; });
    detail::zero_empty_experts(device(), offsets.integers(), per_expert);
    EXPECT_TRUE(per_expert.holds([](int64_t expert, int64_t) { return expert == 1; }));
  }
}

}  // namespace
}  // namespace tokenyard::test
