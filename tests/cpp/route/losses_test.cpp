#include <algorithm>
#include <cmath>

#include "support/expected.h"
#include "tokenyard/detail/router_losses.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(RouterLossesTest);

constexpr double kBalanceWeight = 0.5;
constexpr double kZWeight = -0.25;

Table scalar(DType dtype, double value) {
  return {dtype, 1, 1, [=](int64_t, int64_t) { return value; }};
}

/// Every third token is padding, and its logits are NaN.
struct Problem {
  Score score;
  Table logits;
  Table demand;
  Table mask;
  double scale = 0;

  Problem(Score kind, DType dtype, int64_t tokens, int64_t experts)
      : score(kind),
        logits(Table::random(dtype, tokens, experts, 1)),
        demand(Table::random_ids(DType::kInt32, 1, experts, 1, 50)),
        mask(DType::kByte, tokens, 1, [](int64_t token, int64_t) { return token % 3 != 1; }, 1) {
    for (int64_t token = 0; token < tokens; ++token) {
      scale += mask.at(token, 0);
      for (int64_t e = 0; e < experts; ++e)
        logits.set(token, e, mask.at(token, 0) != 0 ? 4 * logits.at(token, e) : NAN);
    }
    scale = 1 / std::max(scale, 1.0);
  }

  /// This is a token's part of both losses, with `step` added to its logit of `moved`.
  [[nodiscard]] detail::Losses<double> part(int64_t token, int64_t moved = 0,
                                            double step = 0) const {
    if (mask.at(token, 0) == 0) return {};
    double powers = 0;
    double scores = 0;
    double dot = 0;
    double asked = 0;
    for (int64_t e = 0; e < logits.cols(); ++e) {
      const double power = std::exp(logits.at(token, e) + (e == moved ? step : 0));
      const double value = score_of(score, power);
      powers += power, scores += value, dot += value * demand.at(0, e), asked += demand.at(0, e);
    }
    return {scale * static_cast<double>(logits.cols()) * dot / scores / asked,
            scale * std::pow(std::log(powers), 2)};
  }

  [[nodiscard]] double gradient(int64_t token, int64_t expert) const {
    constexpr double kStep = 1e-5;
    const auto above = part(token, expert, kStep);
    const auto below = part(token, expert, -kStep);
    return (kBalanceWeight * (above.balance - below.balance) + kZWeight * (above.z - below.z)) /
           (2 * kStep);
  }
};

void expect_both_passes(const Device& device, const Problem& problem) {
  const Table& logits = problem.logits;
  const bool is_double = logits.dtype() == DType::kFloat64;
  const DType wide = is_double ? DType::kFloat64 : DType::kFloat32;
  const detail::RouterLogits router{logits, problem.score, problem.mask};
  const detail::Losses<Table> out{{wide, 1, 1}, {wide, 1, 1}};
  const detail::Losses<Table> factors{{wide, 1, logits.cols()}, {wide, 1, 1}};
  const Table scratch = scratch_of(detail::router_losses_scratch_bytes(logits));
  router_losses(device, router, problem.demand, {out.balance, out.z}, {factors.balance, factors.z},
                scratch.bytes());
  detail::Losses<double> total{};
  for (int64_t token = 0; token < logits.rows(); ++token)
    total.balance += problem.part(token).balance, total.z += problem.part(token).z;
  const double error = is_double ? 1e-13 : 1e-6;
  EXPECT_TRUE(out.balance.holds([&](int64_t, int64_t) { return total.balance; }, error));
  EXPECT_TRUE(out.z.holds([&](int64_t, int64_t) { return total.z; }, error * total.z));

  const detail::Losses<Table> grads{scalar(wide, kBalanceWeight), scalar(wide, kZWeight)};
  const Table grad_logits(logits.dtype(), logits.rows(), logits.cols(), 3);
  router_losses_backward(device, router, {grads.balance, grads.z}, {factors.balance, factors.z},
                         grad_logits);
  const double rounding = is_double ? 1e-9 : logits.dtype() == wide ? 2e-6 : 4e-3;
  EXPECT_TRUE(grad_logits.holds([&](int64_t t, int64_t e) { return problem.gradient(t, e); },
                                rounding * problem.scale));
}

TEST_P(RouterLossesTest, MatchTheirDefinitionsAndDifferences) {
  for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    for (const DType dtype : kFloats) {
      for (const int64_t experts : {1, 7, 70})
        expect_both_passes(device(), Problem(score, dtype, 6, experts));
    }
  }
}

TEST_P(RouterLossesTest, TakeAnyNumberOfTokens) {
  for (const int64_t tokens : {0, 1, 1100})
    expect_both_passes(device(), Problem(Score::kSigmoid, DType::kFloat32, tokens, 3));
}

}  // namespace
}  // namespace tokenyard::test
