// The contract, stated slowly.
#pragma once

#include <gmock/gmock.h>

#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "support/table.h"

namespace tokenyard::test {

/// A sum as the library keeps it: products and additions each rounded to float32, or to float64.
class RunningSum {
 public:
  explicit RunningSum(DType row_dtype)
      : precision_(row_dtype == DType::kFloat64 ? row_dtype : DType::kFloat32) {}

  RunningSum& add(double weight, double value) {
    const double product = round_to(precision_, weight) * round_to(precision_, value);
    total_ = round_to(precision_, total_ + round_to(precision_, product));
    return *this;
  }

  operator double() const { return total_; }

 private:
  DType precision_;
  double total_ = 0;
};

inline double dot(const Table& a, int64_t a_row, const Table& b, int64_t b_row) {
  double total = 0;
  for (int64_t col = 0; col < a.cols(); ++col) total += a.at(a_row, col) * b.at(b_row, col);
  return total;
}

/// The score of a logit whose exponential is `power`, where its token's add up to `total`.
inline double score_of(Score score, double power, double total = 1) {
  return score == Score::kSoftmax   ? power / total
         : score == Score::kSigmoid ? power / (1 + power)
                                    : std::sqrt(std::log1p(power));
}

/// Matches a call that throws std::invalid_argument with these words.
inline auto is_refused(const std::string& words) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(words));
}

}  // namespace tokenyard::test
