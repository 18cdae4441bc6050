#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "tokenyard/activation.h"

namespace tokenyard::test {

inline std::vector<Activation> every_activation() {
  std::vector<Activation> all(16);  // the last is the default
  for (int i = 0; i < 15; ++i) {
    all[i] = {static_cast<Activation::Kind>(i / 3), static_cast<Activation::Layout>(i % 3), 1.702,
              0.7, 1};
  }
  return all;
}

inline int64_t up_width_of(const Activation& activation, int64_t width) {
  return activation.layout == Activation::Layout::kUngated ? width : 2 * width;
}

inline double apply_kind(const Activation& activation, double x) {
  switch (activation.kind) {
    case Activation::Kind::kSilu:
      return x / (1 + std::exp(-activation.alpha * x));
    case Activation::Kind::kGelu:
      return x / 2 * std::erfc(-x / std::numbers::sqrt2);
    case Activation::Kind::kGeluTanh:
      return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
    case Activation::Kind::kRelu:
      return std::max(x, 0.0);
    default:
      return x * std::max(x, 0.0);
  }
}

/// Column `col` of the activation of a row whose column c is input(c).
template <class Input>
double activated(const Activation& activation, int64_t width, int64_t col, Input input) {
  if (activation.layout == Activation::Layout::kUngated) return apply_kind(activation, input(col));
  const bool halves = activation.layout == Activation::Layout::kHalves;
  const double gate = std::min(input(halves ? col : 2 * col), activation.limit);
  const double up =
      std::clamp(input(halves ? width + col : 2 * col + 1), -activation.limit, activation.limit);
  return apply_kind(activation, gate) * (up + activation.up_offset);
}

}  // namespace tokenyard::test
