#include <vector>

#include "support/activation.h"
#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(DecodeTest);

constexpr int64_t kExperts = 2;

struct OwnedLinear {
  bool transposed;
  Table weight;
  Table bias;

  OwnedLinear(DType dtype, int64_t in, int64_t out, bool is_transposed)
      : transposed(is_transposed),
        weight(Table::random(dtype, kExperts * (transposed ? in : out), transposed ? out : in)),
        bias(Table::random(dtype, kExperts, out)) {}

  operator ExpertLinear() const {
    ConstMatrix first = weight;
    first.rows /= kExperts;
    return {first, first.rows * first.cols, transposed, bias};
  }

  [[nodiscard]] std::vector<double> apply(int64_t expert, const std::vector<double>& in) const {
    const int64_t first = expert * weight.rows() / kExperts;
    std::vector<double> out(bias.cols());
    for (int64_t o = 0; o < bias.cols(); ++o) {
      out[o] = bias.at(expert, o);
      for (int64_t i = 0; i < std::ssize(in); ++i)
        out[o] += in[i] * (transposed ? weight.at(first + i, o) : weight.at(first + o, i));
    }
    return out;
  }
};

void expect_right_layer(const Device& device, const Activation& activation, DType dtype,
                        bool transposed, std::array<int64_t, 3> shape) {
  const auto [tokens, hidden, width] = shape;
  const OwnedLinear up(dtype, hidden, up_width_of(activation, width), transposed);
  const OwnedLinear down(dtype, width, hidden, transposed);
  const Table x = Table::random(dtype, tokens, hidden);
  const Table add = Table::random(DType::kFloat32, tokens, hidden);
  const Table weights = Table::random(DType::kFloat32, tokens, 2);
  Table ids = Table::random_ids(DType::kInt64, tokens, 2, 0, kExperts, tokens % 2);
  if (tokens > 1) ids.set(1, 0, kExperts);
  const Experts experts{kExperts, up, down, activation};
  const Table out(dtype, tokens, hidden);
  const Table scratch = scratch_of(decode_scratch_bytes(device, tokens, 2, experts));
  decode(device, x, ids, weights, experts, out, scratch.bytes(), add);

  std::vector<double> sums(tokens * hidden);
  double largest = 1;
  for (int64_t slot = 0; slot < 2 * tokens; ++slot) {
    const auto expert = static_cast<int64_t>(ids.at(slot / 2, slot % 2));
    if (expert == kExperts) continue;
    std::vector<double> row(hidden);
    for (int64_t col = 0; col < hidden; ++col) row[col] = x.at(slot / 2, col);
    const std::vector<double> pre = up.apply(expert, row);
    row.resize(width);
    for (int64_t col = 0; col < width; ++col)
      row[col] = activated(activation, width, col, [&](int64_t c) { return pre[c]; });
    row = down.apply(expert, row);
    for (int64_t col = 0; col < hidden; ++col) {
      sums[slot / 2 * hidden + col] += weights.at(slot / 2, slot % 2) * row[col];
      largest = std::max(largest, std::abs(row[col]));
    }
  }
  EXPECT_TRUE(
      out.holds([&](int64_t t, int64_t col) { return sums[t * hidden + col] + add.at(t, col); },
                largest * (dtype == DType::kFloat32 ? 1e-5 : 2e-2)));
}

TEST_P(DecodeTest, ComputesEveryActivationInBothWeightLayouts) {
  size_t turn = 0;
  for (const Activation& activation : every_activation()) {
    expect_right_layer(device(), activation, kFloats.at(turn / 4 % 3), turn % 2 == 1,
                       {1, 24, turn % 4 < 2 ? 40 : 37});
    ++turn;
  }
}

TEST_P(DecodeTest, HandlesDeepWeightsAndSeveralGroupsOfOneExpert) {
  for (const bool transposed : {false, true}) {
    expect_right_layer(device(), {}, DType::kBFloat16, transposed, {1, 552, 8});
    expect_right_layer(device(), {}, DType::kFloat16, transposed, {12, 8, 8});
    expect_right_layer(device(), {}, DType::kFloat32, transposed, {21, 4, 4});
    expect_right_layer(device(), {}, DType::kFloat32, transposed, {0, 4, 4});
  }
}

TEST_P(DecodeTest, NamesMisuse) {
  const OwnedLinear up(DType::kFloat32, 8, 6, false);
  const OwnedLinear half(DType::kFloat16, 3, 8, false);
  EXPECT_THAT([&] { decode_scratch_bytes(device(), 1, 2, {kExperts, up, up}); },
              is_refused("w_down takes 8 columns to 6"));
  EXPECT_THAT([&] { decode_scratch_bytes(device(), 1, 2, {kExperts, up, half}); },
              is_refused("w_down has dtype float16"));
}

}  // namespace
}  // namespace tokenyard::test
