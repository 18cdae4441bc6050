#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(RouteTest);

using Doubles = std::vector<double>;

Doubles row_of(const Table& table, int64_t row) {
  Doubles values(table.cols());
  for (int64_t col = 0; col < table.cols(); ++col) values[col] = table.at(row, col);
  return values;
}

Doubles scores_of(Doubles logits, Score score) {
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);
  for (double& x : logits) x = score_of(score, std::exp(x), total);
  return logits;
}

std::vector<int> best_first(const Doubles& keys) {
  std::vector<int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return keys[a] > keys[b]; });
  return order;
}

std::vector<int> expected_order(const Doubles& logits, const Table* bias,
                                const RouteOptions& options) {
  if (bias == nullptr && options.groups == 1) return best_first(logits);
  Doubles keys = scores_of(logits, options.score);
  for (size_t e = 0; bias != nullptr && e < keys.size(); ++e)
    keys[e] += bias->at(0, static_cast<int64_t>(e));
  const int64_t size = std::ssize(keys) / options.groups;
  Doubles ranks;
  for (auto first = keys.begin(); first != keys.end(); first += size) {
    Doubles group(first, first + size);
    std::ranges::sort(group, std::greater());
    ranks.push_back(
        std::accumulate(group.begin(), group.begin() + std::min(options.group_top, size), 0.0));
  }
  const std::vector<int> groups = best_first(ranks);
  for (int64_t place = options.top_groups; place < options.groups; ++place)
    std::fill_n(keys.begin() + groups[place] * size, size, -INFINITY);
  return best_first(keys);
}

Doubles expected_weights(const Doubles& logits, const Doubles& ids, const RouteOptions& options) {
  const Doubles scores = scores_of(logits, options.score);
  Doubles weights;
  for (const double id : ids)
    weights.push_back(
        id >= 0 && id < static_cast<double>(scores.size()) ? scores[static_cast<size_t>(id)] : 0);
  const double sum = std::accumulate(weights.begin(), weights.end(), 1e-20);
  for (double& weight : weights) weight *= options.scale / (options.renormalize ? sum : 1);
  return weights;
}

/// Checks the weights of these ids, and their gradient by central differences at some experts.
void expect_right_weights(const Device& device, const Table& logits, const Table& weights,
                          const Table& ids, const RouteOptions& options) {
  const Table grad = Table::random(DType::kFloat32, ids.rows(), ids.cols());
  const Table grad_logits(logits.dtype(), logits.rows(), logits.cols(), 1);
  route_backward(device, grad, logits, ids, grad_logits, options);
  synchronize();
  for (int64_t t = 0; t < ids.rows(); ++t) {
    EXPECT_THAT(row_of(weights, t),
                testing::Pointwise(testing::DoubleNear(2e-6),
                                   expected_weights(row_of(logits, t), row_of(ids, t), options)));
    for (const double place :
         {0.0, ids.at(t, 0), ids.at(t, ids.cols() - 1), static_cast<double>(logits.cols() - 1)}) {
      const auto expert = std::clamp<int64_t>(static_cast<int64_t>(place), 0, logits.cols() - 1);
      const auto loss = [&](double step) {
        Doubles moved = row_of(logits, t);
        moved[expert] += step;
        const Doubles values = expected_weights(moved, row_of(ids, t), options);
        return std::inner_product(values.begin(), values.end(), row_of(grad, t).begin(), 0.0);
      };
      const double slope = (loss(1e-5) - loss(-1e-5)) / 2e-5;
      EXPECT_NEAR(grad_logits.at(t, expert), slope,
                  2e-6 + (logits.dtype() < DType::kFloat32 ? std::abs(slope) / 200 : 0));
    }
  }
}

struct Case {
  int64_t experts;
  int64_t k;
  bool has_bias = false;
  RouteOptions options = {};
};

TEST_P(RouteTest, ChoosesAndWeighsForEveryKindOfRouter) {
  const std::vector<Case> cases = {
      {1, 1},
      {8, 2, false, {.renormalize = true}},
      {27, 27, true, {.score = Score::kSigmoid}},
      {32, 3, true},
      {60, 4},
      {64, 32, true},
      {248, 9},
      {128, 8, false, {.renormalize = true}},
      {130, 64, true, {.renormalize = true}},
      {384, 6, true, {.score = Score::kSqrtSoftplus, .renormalize = true, .scale = 1.5}},
      {1100, 33, false, {.score = Score::kSigmoid}},
      {4096, 2},
      {96, 7, false, {.groups = 6, .top_groups = 2, .group_top = 1}},
      {12, 3, true, {.groups = 3, .top_groups = 2, .group_top = 1}},
      {256, 8, true, {.score = Score::kSigmoid, .renormalize = true, .groups = 8, .top_groups = 4}},
      {250, 5, true, {.score = Score::kSigmoid, .groups = 50, .top_groups = 1, .group_top = 4}},
      {600, 9, false, {.groups = 300, .top_groups = 150}},
      {4096, 9, true, {.score = Score::kSigmoid, .groups = 4096, .top_groups = 9, .group_top = 1}}};
  for (size_t i = 0; i < cases.size(); ++i) {
    auto [experts, k, has_bias, options] = cases[i];
    SCOPED_TRACE(testing::Message() << "case " << i);
    const int64_t tokens = experts > 1000 ? 1 : 5;
    const Table logits =
        Table::random(kFloats.at(i % 4), tokens, experts, experts % 8 == 0 ? 8 : 1);
    const Table bias = Table::random(DType::kFloat32, 1, experts);
    if (has_bias) options.bias = bias;
    const Table weights(DType::kFloat32, tokens, k);
    const Table ids(DType::kInt32, tokens, k, 1);
    route(device(), logits, weights, ids, options);
    ASSERT_TRUE(ids.holds([&](int64_t t, int64_t j) {
      return expected_order(row_of(logits, t), has_bias ? &bias : nullptr, options)[j];
    }));
    expect_right_weights(device(), logits, weights, ids, options);
  }
}

TEST_P(RouteTest, WeighsGivenIdsThatRepeatOrAreOutOfRange) {
  const Table logits = Table::random(DType::kFloat32, 9, 6);
  const Table given = Table::random_ids(DType::kInt64, 9, 40, -1, 7);
  for (const Score score : {Score::kSoftmax, Score::kSigmoid, Score::kSqrtSoftplus}) {
    const RouteOptions options{
        .score = score, .renormalize = score != Score::kSigmoid, .expert_ids = given};
    const Table weights(DType::kFloat32, 9, 40);
    const Table ids(DType::kInt32, 9, 40);
    route(device(), logits, weights, ids, options);
    ASSERT_TRUE(ids.holds([&](int64_t t, int64_t j) { return given.at(t, j); }));
    expect_right_weights(device(), logits, weights, ids, options);
  }
}

TEST_P(RouteTest, TiesGoToTheLowerIdAndNanComesLast) {
  for (const int64_t experts : {6, 128, 200, 301}) {
    const std::array<std::array<double, 6>, 4> starts = {{{NAN, NAN, NAN, NAN, NAN, NAN},
                                                          {NAN, -INFINITY, NAN, INFINITY, -5, NAN},
                                                          {-0.0, 0, -0.0, 0, 0, 0},
                                                          {0, 1, 1, 0, 1, 0}}};
    const Table logits(DType::kFloat32, 4, experts, [&](int64_t t, int64_t e) {
      return starts.at(t).at(std::min<int64_t>(e, 5));
    });
    const Table ids(DType::kInt32, 4, 4);
    const Table weights(DType::kFloat32, 4, 4);
    route(device(), logits, weights, ids);
    EXPECT_THAT(ids.to_vector(),
                testing::ElementsAre(0, 1, 2, 3, 3, 4, 1, 0, 0, 1, 2, 3, 1, 2, 4, 0));
    EXPECT_NEAR(weights.at(2, 0), 1.0 / static_cast<double>(experts), 1e-7);
  }
}

TEST_P(RouteTest, NamesMisuse) {
  const Table logits(DType::kFloat32, 2, 8);
  const Table weights(DType::kFloat32, 2, 5);
  const Table ids(DType::kInt32, 2, 5);
  const auto with = [&](const RouteOptions& options) {
    return [&, options] { route(device(), logits, weights, ids, options); };
  };
  EXPECT_THAT(with({.groups = 3}), is_refused("groups is 3, which does not divide the 8 experts"));
  EXPECT_THAT(with({.groups = 2}), is_refused("k is 5, but only 4 experts are available"));
  EXPECT_THAT(with({.groups = 2, .top_groups = 3}), is_refused("top_groups is 3"));
  EXPECT_THAT(with({.groups = 8, .top_groups = 8}), is_refused("group_top is 2"));
  EXPECT_THAT(with({.bias = weights}), is_refused("bias has shape [2, 5]"));
}

}  // namespace
}  // namespace tokenyard::test
