#include <vector>

#include "support/expected.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(ScatterTest);

void expect_right_sums(const Device& device, DType dtype, const Table& ids, int64_t num_tokens,
                       int64_t hidden) {
  const Table rows = Table::random(dtype, ids.rows(), hidden);
  const Table gates = Table::random(DType::kFloat32, ids.rows(), 1, hidden % 2);
  const Table out(dtype, num_tokens, hidden);
  const Table scratch = scratch_of(scatter_combine_scratch_bytes(device, ids.rows(), num_tokens));
  scatter_combine(device, rows, ids, out, scratch.bytes(), gates);
  std::vector<RunningSum> sums(num_tokens * hidden, RunningSum(dtype));
  for (int64_t row = 0; row < ids.rows(); ++row) {
    const auto token = static_cast<int64_t>(ids.at(row, 0));
    for (int64_t col = 0; token >= 0 && token < num_tokens && col < hidden; ++col) {
      sums[token * hidden + col].add(gates.at(row, 0), rows.at(row, col));
    }
  }
  EXPECT_TRUE(out.holds([&](int64_t token, int64_t col) { return sums[token * hidden + col]; }));
}

TEST_P(ScatterTest, SumsAnyIdsInRowOrder) {
  for (const auto [tokens, rows, hidden] : std::vector<std::array<int64_t, 3>>{{5, 0, 8},
                                                                               {0, 3, 8},
                                                                               {1, 500, 16},
                                                                               {40, 37, 33},
                                                                               {50, 100, 128},
                                                                               {3, 9, 1100},
                                                                               {17, 8192, 2}}) {
    for (const DType dtype : kFloats) {
      expect_right_sums(device(), dtype, Table::random_ids(DType::kInt64, rows, 1, -2, tokens + 2),
                        tokens, hidden);
    }
  }
}

TEST_P(ScatterTest, HonoursIdsThatAreAlmostInTokenOrder) {
  Table ids(DType::kInt32, 96, 1,
            [](int64_t row, int64_t) { return static_cast<double>(row >> 1); });
  expect_right_sums(device(), DType::kFloat32, ids, 48, 128);
  ids.set(95, 0, 0);
  ids.set(40, 0, -1);
  expect_right_sums(device(), DType::kFloat32, ids, 48, 128);
}

TEST_P(ScatterTest, GroupsManyRowsFirst) {
  expect_right_sums(device(), DType::kBFloat16,
                    Table::random_ids(DType::kInt32, 9000, 1, -1, 1501, 1), 1500, 8);
  expect_right_sums(device(), DType::kFloat32, Table::random_ids(DType::kInt64, 9000, 1, 2, 3), 4,
                    3);
}

TEST_P(ScatterTest, KeepsRowOrderInVeryLongSums) {
  // Runs of 255, 256 and 257 rows lie on both sides of the length from which a sum is long.
  const auto token_of = [](int64_t row, int64_t) -> double {
    if (row % 2 == 0) return row % 10 == 0 ? -1 : 0;
    const int64_t place = row / 2;
    return place < 255 ? 7 : place < 511 ? 8 : place < 768 ? 39 : static_cast<double>(place % 7);
  };
  const Table ids(DType::kInt32, 8300, 1, token_of);
  expect_right_sums(device(), DType::kBFloat16, ids, 40, 40);
  expect_right_sums(device(), DType::kFloat16, ids, 40, 35);
  expect_right_sums(device(), DType::kFloat64, ids, 40, 2);
}

TEST_P(ScatterTest, BackwardGathersAndZeroesSkippedRows) {
  for (const DType dtype : kFloats) {
    for (const int64_t hidden : {5, 272}) {
      const Table ids = Table::random_ids(DType::kInt32, 21, 1, -2, 8);
      const Table grad = Table::random(dtype, 6, hidden);
      const Table rows = Table::random(dtype, 21, hidden);
      const Table gates = Table::random(dtype, 21, 1);
      const Table grad_rows(dtype, 21, hidden);
      const Table grad_gates(DType::kFloat32, 21, 1);
      scatter_combine_backward(device(), grad, ids, grad_rows, gates, rows, grad_gates);
      const auto token = [&](int64_t row) { return static_cast<int64_t>(ids.at(row, 0)); };
      const auto is_live = [&](int64_t row) { return token(row) >= 0 && token(row) < 6; };
      EXPECT_TRUE(grad_rows.holds([&](int64_t row, int64_t col) -> double {
        return is_live(row) ? RunningSum(dtype).add(gates.at(row, 0), grad.at(token(row), col))
                            : 0.0;
      }));
      EXPECT_TRUE(grad_gates.holds(
          [&](int64_t row, int64_t) { return is_live(row) ? dot(grad, token(row), rows, row) : 0; },
          1e-5));
    }
  }
}

TEST_P(ScatterTest, NamesMisuse) {
  const Table rows(DType::kFloat32, 8, 4);
  const Table out(DType::kFloat32, 3, 4);
  const Table ids(DType::kInt32, 7, 1);
  EXPECT_THAT([&] { scatter_combine(device(), rows, ids, out, {}); },
              is_refused("token_idx has shape [7, 1]"));
  EXPECT_THAT([&] { scatter_combine_scratch_bytes(device(), 8, -1); },
              is_refused("num_tokens is -1"));
}

}  // namespace
}  // namespace tokenyard::test
