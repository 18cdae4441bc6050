#include "tokenyard/detail/activate.h"

#include <numeric>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(ActivateTest);

void expect_right_activation(const Device& device, const Activation& activation, DType dtype,
                             int64_t width) {
  const OwnedPlan plan(device, Table::random_ids(DType::kInt32, 3, 2, -1, 2), 2, {.capacity = 3});
  const Table pre = Table::random(dtype, 6, up_width_of(activation, width));
  const Table grad = Table::random(dtype, 6, width);
  const Table weights = Table::random(DType::kFloat32, 3, 2);
  const Table out(dtype, 6, width);
  const Table grad_pre(dtype, 6, pre.cols());
  const Table grad_weights(DType::kFloat32, 3, 2);
  detail::activate(device, pre, plan, weights, activation, out);
  detail::activate_backward(device, grad, pre, plan, weights, activation, grad_pre, grad_weights);
  synchronize();

  Sums values(out);
  Sums of_pre(grad_pre);
  Sums of_weights(grad_weights);
  for (int64_t row = 0; row < 6; ++row) {
    const int64_t slot = plan.source(row);
    if (slot < 0) continue;
    const double weight = weights.at(slot / 2, slot % 2);
    const Vector result = activated(activation, row_values(pre, row));
    const Vector back = row_values(grad, row);
    values.add(row, result, weight);
    of_pre.add(row, activation_gradient(activation, row_values(pre, row), back), weight);
    of_weights.values[slot] = std::inner_product(back.begin(), back.end(), result.begin(), 0.0);
  }
  EXPECT_TRUE(values.are_in(out, dtype));
  EXPECT_TRUE(of_pre.are_in(grad_pre, dtype));
  EXPECT_TRUE(of_weights.are_in(grad_weights, DType::kFloat32));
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
