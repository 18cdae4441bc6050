#include <vector>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(DecodeTest);

constexpr int64_t kExperts = 2;

void expect_right_layer(const Device& device, const Activation& activation, DType dtype,
                        bool transposed, std::array<int64_t, 3> shape, bool chooses = false) {
  const auto [tokens, hidden, width] = shape;
  const OwnedLinear up(dtype, kExperts, hidden, up_width_of(activation, width), transposed);
  const OwnedLinear down(dtype, kExperts, width, hidden, transposed);
  const Table x = Table::random(dtype, tokens, hidden);
  const Table add = Table::random(DType::kFloat32, tokens, hidden);
  const Table weights = Table::random(DType::kFloat32, tokens, 2);
  Table ids = Table::random_ids(DType::kInt64, tokens, 2, 0, kExperts, tokens % 2);
  if (tokens > 1) ids.set(1, 0, kExperts);
  const Experts experts{kExperts, up, down, activation};
  const Table out(dtype, tokens, hidden);
  if (chooses) {
    const Table scratch = scratch_of(expert_mlp_scratch_bytes(device, tokens, 2, experts));
    expert_mlp(device, x, ids, weights, experts, out, scratch.bytes(), add);
  } else {
    const Table scratch = scratch_of(decode_scratch_bytes(device, tokens, 2, experts));
    decode(device, x, ids, weights, experts, out, scratch.bytes(), add);
  }

  const ExactLinear exact_up(up);
  const ExactLinear exact_down(down);
  Sums sums(out);
  for (int64_t slot = 0; slot < 2 * tokens; ++slot) {
    const int64_t token = slot / 2;
    const auto expert = static_cast<int64_t>(ids.at(token, slot % 2));
    if (slot % 2 == 0) sums.add(token, row_values(add, token));
    if (expert == kExperts) continue;
    const Vector pre = exact_up.forward(expert, row_values(x, token));
    sums.add(token, exact_down.forward(expert, activated(activation, pre)),
             weights.at(token, slot % 2));
  }
  EXPECT_TRUE(sums.are_in(out, dtype));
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

TEST_P(DecodeTest, ExpertMlpTakesIdsOnBothSidesOfStreaming) {
  const OwnedLinear up(DType::kFloat16, kExperts, 8, 16, false);
  const OwnedLinear down(DType::kFloat16, kExperts, 8, 8, false);
  for (const int64_t tokens : {0, 1, 21}) {
    EXPECT_EQ(prefers_decode(device(), tokens, 2, {kExperts, up, down}), tokens < 21);
    expect_right_layer(device(), {}, DType::kFloat16, false, {tokens, 8, 8}, true);
  }
}

TEST_P(DecodeTest, NamesMisuse) {
  const OwnedLinear up(DType::kFloat32, kExperts, 8, 6, false);
  const OwnedLinear half(DType::kFloat16, kExperts, 3, 8, false);
  EXPECT_THAT([&] { decode_scratch_bytes(device(), 1, 2, {kExperts, up, up}); },
              is_refused("w_down takes 8 columns to 6"));
  EXPECT_THAT([&] { decode_scratch_bytes(device(), 1, 2, {kExperts, up, half}); },
              is_refused("w_down has dtype float16"));
}

}  // namespace
}  // namespace tokenyard::test
