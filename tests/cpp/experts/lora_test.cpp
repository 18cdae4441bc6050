#include <algorithm>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(LoraTest);

constexpr int64_t kExperts = 2;
constexpr int64_t kTokens = 5;
constexpr int64_t kRank = 3;
constexpr float kScale = 0.5;

template <class Void>
FactorView<Void> factor_of(const Table& table) {
  const Matrix all = table;
  const int64_t rows = all.rows / kExperts;
  if (all.stride == all.cols) return {all.data, all.dtype, rows, all.cols};
  return {all.data, all.dtype, rows, all.cols, kDense, all.stride};
}

/// A weight with float32 factors, and the weight that they act as.
struct Adapted {
  OwnedLinear base, merged;
  Table a, b, grad_a, grad_b;
  int64_t outputs;

  Adapted(DType dtype, int64_t in, int64_t out)
      : base(dtype, kExperts, in, out, false),
        merged(dtype, kExperts, in, out, false),
        a(Table::random(DType::kFloat32, kExperts * kRank, in, 1)),
        b(Table::random(DType::kFloat32, kExperts * out, kRank)),
        grad_a(DType::kFloat32, a.rows(), in),
        grad_b(DType::kFloat32, b.rows(), kRank),
        outputs(out) {
    merged.bias =
        Table(dtype, kExperts, out, [&](int64_t e, int64_t o) { return base.bias.at(e, o); });
    merged.weight = Table(dtype, kExperts * out, in, [&](int64_t row, int64_t col) {
      double sum = base.weight.at(row, col);
      for (int64_t r = 0; r < kRank; ++r)
        sum += kScale * b.at(row, r) * a.at(row / out * kRank + r, col);
      return sum;
    });
  }

  operator ExpertLinear() const {
    ExpertLinear linear = base;
    linear.lora = {factor_of<const void>(a), factor_of<const void>(b), kScale};
    return linear;
  }

  [[nodiscard]] LinearGradients gradients() const {
    return {.lora_a = factor_of<void>(grad_a), .lora_b = factor_of<void>(grad_b)};
  }

  /// By the chain rule, from the merged weight's gradient.
  void expect_gradients() const {
    Sums of_a(a);
    Sums of_b(b);
    for (int64_t row = 0; row < b.rows(); ++row) {
      for (int64_t r = 0; r < kRank; ++r) {
        const int64_t own = row / outputs * kRank + r;
        of_a.add(own, row_values(merged.grad_weight, row), kScale * b.at(row, r));
        for (int64_t col = 0; col < a.cols(); ++col)
          of_b.values[row * kRank + r] += kScale * merged.grad_weight.at(row, col) * a.at(own, col);
      }
    }
    EXPECT_TRUE(of_a.are_in(grad_a, base.weight.dtype()));
    EXPECT_TRUE(of_b.are_in(grad_b, base.weight.dtype()));
  }
};

TEST_P(LoraTest, ActsAsTheMergedWeightForwardBackwardAndWhenStreamed) {
  for (const DType dtype : {DType::kFloat16, DType::kFloat32}) {
    const Adapted up(dtype, 16, 16);
    const Adapted down(dtype, 8, 16);
    const Table ids = Table::random_ids(DType::kInt32, kTokens, 2, 0, kExperts);
    const Table x = Table::random(dtype, kTokens, 16);
    const Table weights = Table::random(DType::kFloat32, kTokens, 2);
    const OwnedPlan plan(device(), ids, kExperts);
    const Experts adapted{kExperts, up, down};
    const Table saved = scratch_of(expert_mlp_saved_bytes(plan.num_rows(), adapted));
    const Table scratch =
        scratch_of(std::max({expert_mlp_backward_scratch_bytes(device(), plan.num_rows(), adapted),
                             expert_mlp_scratch_bytes(device(), plan.num_rows(), adapted),
                             decode_scratch_bytes(device(), kTokens, 2, adapted)}));
    const auto train = [&](const Experts& experts, const LinearGradients& of_up,
                           const LinearGradients& of_down) {
      std::array results{Table(dtype, kTokens, 16), Table(dtype, kTokens, 16)};
      expert_mlp(device(), x, plan, weights, experts, results[0], scratch.bytes(),
                 {.saved = saved.bytes()});
      expert_mlp_backward(device(), x, x, plan, weights, experts, saved.bytes(),
                          {results[1], std::nullopt, of_up, of_down}, scratch.bytes());
      synchronize();
      return results;
    };
    const auto got = train(adapted, up.gradients(), down.gradients());
    const auto expected =
        train({kExperts, up.merged, down.merged}, up.merged.gradients(), down.merged.gradients());
    const Table streamed(dtype, kTokens, 16);
    decode(device(), x, ids, weights, adapted, streamed, scratch.bytes());
    EXPECT_TRUE(is_near(streamed, expected[0]));
    EXPECT_TRUE(is_near(got[0], expected[0]));
    EXPECT_TRUE(is_near(got[1], expected[1]));
    up.expect_gradients();
    down.expect_gradients();
  }
}

TEST_P(LoraTest, NamesFactorsThatDoNotFit) {
  const Adapted up(DType::kFloat32, 16, 16);
  const Adapted down(DType::kFloat32, 8, 16);
  Experts experts{kExperts, up, down};
  experts.down.lora = experts.up.lora;
  EXPECT_THAT([&] { expert_mlp_saved_bytes(4, experts); },
              is_refused("w_down's lora.a has shape [3, 16]"));
}

}  // namespace
}  // namespace tokenyard::test
