#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "support/backends.h"

namespace tokenyard::test {

inline constexpr std::array kFloats = {DType::kFloat16, DType::kBFloat16, DType::kFloat32,
                                       DType::kFloat64};

/// To nearest even, by arithmetic that shares nothing with the library's conversions.
double round_to(DType dtype, double value);

/// A matrix that owns exactly its own bytes, and starts out as garbage. Values pass as doubles.
class Table {
 public:
  using Values = std::function<double(int64_t row, int64_t col)>;

  /// `skew` elements come before each row, which makes it strided and, if odd, misaligned.
  Table(DType dtype, int64_t rows, int64_t cols, int64_t skew = 0);
  Table(DType dtype, int64_t rows, int64_t cols, const Values& values, int64_t skew = 0);

  /// Seeded values in (-1, 1).
  static Table random(DType dtype, int64_t rows, int64_t cols, int64_t skew = 0);
  /// Seeded integers in [low, high).
  static Table random_ids(DType dtype, int64_t rows, int64_t cols, int64_t low, int64_t high,
                          int64_t skew = 0);

  [[nodiscard]] double at(int64_t row, int64_t col) const;
  void set(int64_t row, int64_t col, double value);

  operator Matrix() const { return view_; }
  operator ConstMatrix() const { return view_; }
  [[nodiscard]] int64_t rows() const { return view_.rows; }
  [[nodiscard]] int64_t cols() const { return view_.cols; }
  [[nodiscard]] DType dtype() const { return view_.dtype; }

  // These three are for dense tables. The last waits for the device.
  [[nodiscard]] std::span<int32_t> integers() const;
  [[nodiscard]] Scratch bytes() const;
  [[nodiscard]] std::vector<int32_t> to_vector() const;

  /// Waits for the device. Then each element must be within `tolerance` of `expected`, rounded to
  /// this dtype. NaN matches NaN.
  [[nodiscard]] testing::AssertionResult holds(const Values& expected, double tolerance = 0) const;

 private:
  [[nodiscard]] std::byte* address(int64_t row, int64_t col) const;

  std::unique_ptr<void, decltype(&release)> memory_;
  Matrix view_;
};

inline Table scratch_of(size_t bytes) { return {DType::kByte, 1, static_cast<int64_t>(bytes)}; }

/// A plan and its memory.
struct OwnedPlan {
  Table rows, sources, counts, offsets, demand;

  /// Allocates only.
  OwnedPlan(int64_t num_tokens, int64_t k, int64_t num_experts, int64_t num_rows);
  OwnedPlan(const Device& device, const Table& ids, int64_t num_experts,
            const PlanOptions& options = {});

  static OwnedPlan from_mask(const Device& device, const Table& mask,
                             std::optional<int64_t> num_rows, const PlanOptions& options = {});

  operator Plan() const;
  [[nodiscard]] int64_t num_rows() const { return sources.cols(); }
  [[nodiscard]] int64_t row(int64_t token, int64_t choice) const {
    return rows.integers()[token * rows.cols() + choice];
  }
  [[nodiscard]] int64_t source(int64_t row) const { return sources.integers()[row]; }
};

}  // namespace tokenyard::test
