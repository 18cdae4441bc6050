#include <deque>
#include <vector>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(CacheTest);

constexpr int64_t kExperts = 3;
constexpr int64_t kHidden = 8;
constexpr int64_t kWidth = 8;
constexpr int64_t kExpertBytes = 3 * kHidden * kWidth * 2;
constexpr int64_t kTableBytes = 1280;

/// The tests' own memory is pinned already.
struct Model {
  std::deque<OwnedLinear> linears;
  Table memory;
  ExpertCache cache;
  std::vector<Experts> resident;
  std::vector<Experts> offloaded;

  Model(const Device& device, int layers, int64_t entries)
      : memory(scratch_of(kTableBytes + entries * kExpertBytes)), cache(device, memory.bytes()) {
    for (int i = 0; i < layers; ++i) {
      const auto& up = linears.emplace_back(DType::kFloat16, kExperts, kHidden, 2 * kWidth, i == 1);
      const auto& down = linears.emplace_back(DType::kFloat16, kExperts, kWidth, kHidden, i == 1);
      offloaded.push_back(cache.offload(device, resident.emplace_back(kExperts, up, down)));
    }
  }

  void expect_same_bits(const Device& device, int layer, const Table& ids) const {
    const Table x = Table::random(DType::kFloat16, ids.rows(), kHidden);
    const Table weights = Table::random(DType::kFloat32, ids.rows(), ids.cols());
    const auto run = [&](const Experts& experts) {
      Table out(DType::kFloat16, ids.rows(), kHidden);
      const Table scratch =
          scratch_of(expert_mlp_scratch_bytes(device, ids.rows(), ids.cols(), experts));
      expert_mlp(device, x, ids, weights, experts, out, scratch.bytes());
      synchronize();
      return out;
    };
    const Table expected = run(resident[layer]);
    EXPECT_TRUE(run(offloaded[layer]).holds([&](int64_t row, int64_t col) {
      return expected.at(row, col);
    }));
  }
};

Table only(int64_t expert) {
  return {DType::kInt32, 1, 1, [=](int64_t, int64_t) { return static_cast<double>(expert); }};
}

TEST_P(CacheTest, GivesTheBitsOfResidentLayersAtAnySize) {
  for (const int64_t entries : {kExperts, 2 * kExperts + 2}) {
    const Model model(device(), 4, entries);
    for (const int64_t tokens : {1, 12, 2, 0, 12}) {
      for (const int layer : {0, 1, 2, 3, 2})
        model.expect_same_bits(device(), layer, Table::random_ids(DType::kInt64, tokens, 2, -1, 4));
    }
  }
}

TEST_P(CacheTest, FetchesOnlyMissesAndEvictsTheColdest) {
  const Model model(device(), 3, kExperts);
  for (int call = 0; call < 3; ++call) model.expect_same_bits(device(), 0, only(1));
  EXPECT_EQ(model.cache.fetched_bytes(), kExpertBytes);
  for (int call = 0; call < 6; ++call)
    model.expect_same_bits(device(), 1 + call / 3, only(call % 3));
  model.expect_same_bits(device(), 0, only(1));
  EXPECT_EQ(model.cache.fetched_bytes(), 7 * kExpertBytes);
}

TEST_P(CacheTest, NamesMisuse) {
  EXPECT_THAT([&] { const Model small(device(), 1, 0); }, is_refused("a layer needs 1152"));
  Model model(device(), 1, kExperts);
  EXPECT_THAT([&] { model.cache.offload(device(), model.offloaded[0]); },
              is_refused("offloaded already"));
}

}  // namespace
}  // namespace tokenyard::test
