// Random experts, and the layer and its gradients in plain doubles.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "support/activation.h"
#include "support/table.h"

namespace tokenyard::test {

using Vector = std::vector<double>;

inline Vector row_values(const Table& table, int64_t row) {
  Vector values(table.cols());
  for (int64_t col = 0; col < table.cols(); ++col) values[col] = table.at(row, col);
  return values;
}

/// Sums in a matrix's shape.
struct Sums {
  int64_t cols;
  Vector values;

  explicit Sums(const Table& like) : cols(like.cols()), values(like.rows() * cols) {}

  void add(int64_t row, const Vector& terms, double weight = 1) {
    for (int64_t col = 0; col < cols; ++col) values[row * cols + col] += weight * terms[col];
  }

  /// To a few roundings of `dtype`, relative to the largest value.
  [[nodiscard]] testing::AssertionResult are_in(const Table& table, DType dtype) const {
    double largest = 0;
    for (const double value : values) largest = std::max(largest, std::abs(value));
    const double tolerance = dtype == DType::kBFloat16  ? 1.5e-2
                             : dtype == DType::kFloat16 ? 2e-3
                                                        : 5e-6;
    return table.holds([&](int64_t row, int64_t col) { return values[row * cols + col]; },
                       tolerance * largest);
  }
};

inline testing::AssertionResult is_near(const Table& got, const Table& expected) {
  Sums sums(expected);
  for (int64_t row = 0; row < expected.rows(); ++row) sums.add(row, row_values(expected, row));
  return sums.are_in(got, got.dtype());
}

struct OwnedLinear {
  int64_t count;
  bool transposed;
  Table weight;
  Table bias;
  Table grad_weight;
  Table grad_bias;

  OwnedLinear(DType dtype, int64_t experts, int64_t in, int64_t out, bool is_transposed)
      : count(experts),
        transposed(is_transposed),
        weight(Table::random(dtype, count * (transposed ? in : out), transposed ? out : in)),
        bias(Table::random(dtype, count, out)),
        grad_weight(dtype, weight.rows(), weight.cols()),
        grad_bias(dtype, count, out) {}

  operator ExpertLinear() const {
    ConstMatrix first = weight;
    first.rows /= count;
    return {.weight = first, .transposed = transposed, .bias = bias};
  }

  [[nodiscard]] LinearGradients gradients() const {
    Matrix first = grad_weight;
    first.rows /= count;
    return {.weight = first, .bias = grad_bias};
  }
};

/// An OwnedLinear in doubles, which adds up its own gradients.
struct ExactLinear {
  const OwnedLinear& own;
  Sums weight;
  Sums grad_weight;
  Sums grad_bias;

  explicit ExactLinear(const OwnedLinear& linear)
      : own(linear), weight(own.weight), grad_weight(own.weight), grad_bias(own.bias) {
    for (int64_t row = 0; row < own.weight.rows(); ++row)
      weight.add(row, row_values(own.weight, row));
  }

  [[nodiscard]] int64_t place(int64_t expert, int64_t out, int64_t in) const {
    const int64_t first = expert * own.weight.rows() / own.count;
    return own.transposed ? (first + in) * weight.cols + out : (first + out) * weight.cols + in;
  }

  [[nodiscard]] Vector forward(int64_t expert, const Vector& in) const {
    Vector out = row_values(own.bias, expert);
    for (int64_t o = 0; o < std::ssize(out); ++o) {
      for (int64_t i = 0; i < std::ssize(in); ++i)
        out[o] += in[i] * weight.values[place(expert, o, i)];
    }
    return out;
  }

  /// Returns the gradient of `in`.
  Vector backward(int64_t expert, const Vector& in, const Vector& grad) {
    Vector grad_in(in.size());
    grad_bias.add(expert, grad);
    for (int64_t o = 0; o < std::ssize(grad); ++o) {
      for (int64_t i = 0; i < std::ssize(in); ++i) {
        const int64_t at = place(expert, o, i);
        grad_in[i] += grad[o] * weight.values[at];
        grad_weight.values[at] += grad[o] * in[i];
      }
    }
    return grad_in;
  }

  void expect_gradients() const {
    EXPECT_TRUE(grad_weight.are_in(own.grad_weight, own.weight.dtype()));
    EXPECT_TRUE(grad_bias.are_in(own.grad_bias, own.weight.dtype()));
  }
};

inline Vector activated(const Activation& activation, const Vector& pre) {
  Vector out(pre.size() / up_width_of(activation, 1));
  for (int64_t col = 0; col < std::ssize(out); ++col)
    out[col] = activated(activation, std::ssize(out), col, [&](int64_t c) { return pre[c]; });
  return out;
}

/// By differences. `grad` is that of the activation.
inline Vector activation_gradient(const Activation& activation, const Vector& pre,
                                  const Vector& grad) {
  constexpr double kStep = 1e-7;
  Vector out(pre.size());
  for (int64_t moved = 0; moved < std::ssize(pre); ++moved) {
    const int64_t col = activation.layout == Activation::Layout::kInterleaved
                            ? moved / 2
                            : moved % std::ssize(grad);
    const auto value = [&](double step) {
      return activated(activation, std::ssize(grad), col,
                       [&](int64_t c) { return pre[c] + (c == moved ? step : 0); });
    };
    out[moved] = grad[col] * (value(0) - value(-kStep)) / kStep;
  }
  return out;
}

}  // namespace tokenyard::test
