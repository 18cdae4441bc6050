#include <cmath>

#include "support/e4m3.h"
#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(Fp8Test);

/// Quantises x, and compares every scale and code with the contract.
void expect_quantised(const Device& device, const Table& x, const OwnedPlan& plan,
                      Fp8Options options, int64_t skew = 0) {
  const Table rows(DType::kByte, plan.num_rows(), x.cols(), skew);
  const Table scales(DType::kFloat32, (x.cols() + options.block - 1) / options.block,
                     plan.num_rows(), skew);
  dispatch_fp8(device, x, plan, rows, scales, options);
  const auto value = [&](int64_t row, int64_t col) {
    return plan.source(row) < 0
               ? 0
               : static_cast<float>(x.at(plan.source(row) / plan.rows.cols(), col));
  };
  EXPECT_TRUE(scales.holds([&](int64_t block, int64_t row) -> double {
    float amax = 1e-4F;
    for (int64_t col = block * options.block; col < std::min((block + 1) * options.block, x.cols());
         ++col) {
      if (std::isnan(value(row, col))) return NAN;
      amax = std::max(amax, std::abs(value(row, col)));
    }
    return options.power_of_two ? std::exp2(std::ceil(std::log2(double{amax / 448}))) : amax / 448;
  }));
  EXPECT_TRUE(rows.holds([&](int64_t row, int64_t col) {
    return to_e4m3(value(row, col) * (1 / static_cast<float>(scales.at(col / options.block, row))));
  }));
}

TEST_P(Fp8Test, QuantisesEachBlockOfEachRow) {
  for (const auto [tokens, k, hidden, skew] :
       std::vector<std::array<int64_t, 4>>{{0, 2, 32, 0},
                                           {3, 0, 32, 0},
                                           {3, 2, 0, 0},
                                           {9, 1, 1, 0},
                                           {7, 3, 100, 1},
                                           {6, 2, 272, 16},
                                           {3, 70, 48, 0},
                                           {2, 2, 4656, 0}}) {
    const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, tokens, k, -1, 4), 4,
                         {.capacity = tokens * k / 5 + 1});
    for (const DType dtype : kFloats) {
      const Table x = Table::random(dtype, tokens, hidden, skew);
      expect_quantised(device(), x, plan, {128, dtype == DType::kFloat16}, skew);
      expect_quantised(device(), x, plan, {32, dtype != DType::kFloat16}, skew);
    }
  }
}

TEST_P(Fp8Test, RoundsEveryTieToEvenAndKeepsNonFiniteValuesInTheirBlocks) {
  // Each block holds 448, so its scale is 1. The rest step through every code, and between them.
  Table x(DType::kFloat32, 36, 128, [](int64_t token, int64_t col) {
    const double size =
        std::ldexp(1 + static_cast<double>(col % 64) / 64, static_cast<int>(token) - 14);
    return col % 32 == 31 ? 448 : std::min(size, 448.0) * (col < 64 ? 1 : -1);
  });
  x.set(30, 5, NAN);
  x.set(31, 40, -INFINITY);
  x.set(32, 70, 3e38);
  for (int64_t col = 0; col < 32; ++col) x.set(33, col, 0);
  const OwnedPlan plan(device(), Table::random_ids(DType::kInt32, 36, 1, 0, 2), 2);
  for (const bool power_of_two : {false, true})
    expect_quantised(device(), x, plan, {32, power_of_two});
}

TEST_P(Fp8Test, RefusesOtherBlocksAndShapes) {
  const OwnedPlan plan(2, 1, 1, 2);
  const Table x(DType::kFloat32, 2, 64);
  const Table rows(DType::kByte, 2, 64);
  const Table scales(DType::kFloat32, 1, 2);
  EXPECT_THAT([&] { dispatch_fp8(device(), x, plan, rows, scales, {64}); },
              is_refused("block is 64"));
  EXPECT_THAT([&] { dispatch_fp8(device(), x, plan, rows, scales, {32}); },
              is_refused("scales has shape [1, 2], but must be [2, 2]"));
  EXPECT_THAT([&] { dispatch_fp8(device(), x, plan, x, scales); },
              is_refused("rows has dtype float32"));
}

}  // namespace
}  // namespace tokenyard::test
