// These jobs describe the router, with the arithmetic that all back ends share.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/common.h"
#include "core/gemm/scalar_math.h"
#include "core/order.h"
#include "tokenyard/route.h"

namespace tokenyard::detail {

constexpr int kMaxRouteExperts = 4096;
constexpr int kMaxRouteChoices = 64;
constexpr float kRenormalizeEpsilon = 1e-20F;

/// Softmax needs to know this much of a token's other logits.
struct SoftmaxSums {
  float max = 0;
  float total = 1;
};

/// This says how chosen experts' logits become weights.
struct Weighing {
  Score score;
  bool renormalize;
  float scale;

  [[nodiscard]] TOKENYARD_INLINE float score_of(float logit, SoftmaxSums sums) const {
    switch (score) {
      case Score::kSoftmax:
        return expf(logit - sums.max) / sums.total;
      case Score::kSigmoid:
        return sigmoid(logit);
      case Score::kSqrtSoftplus:
        break;
    }
    return sqrtf(logit > 20 ? logit : log1pf(expf(logit)));
  }

  /// `sum` is that of the token's chosen scores.
  [[nodiscard]] TOKENYARD_INLINE float weight(float value, float sum) const {
    return (renormalize ? value / (sum + kRenormalizeEpsilon) : value) * scale;
  }

  // For the backward pass, `dot` is the sum of the chosen scores times their weights' gradients.

  /// This is a chosen logit's gradient through its own score, which is `value`.
  [[nodiscard]] TOKENYARD_INLINE float own_gradient(float grad, float logit, float value, float sum,
                                                    float dot) const {
    if (value == 0) return 0;
    float slope = value;
    switch (score) {
      case Score::kSoftmax:
        break;
      case Score::kSigmoid:
        slope = value * sigmoid(-logit);
        break;
      case Score::kSqrtSoftplus:
        slope = sigmoid(logit) / (2 * value);
        break;
    }
    return weight(slope, sum) * (renormalize ? grad - dot / (sum + kRenormalizeEpsilon) : grad);
  }

  /// Through softmax's total, every logit's gradient has its score times this.
  [[nodiscard]] TOKENYARD_INLINE float shared_gradient(float sum, float dot) const {
    return -weight(dot, sum) *
           (renormalize ? kRenormalizeEpsilon / (sum + kRenormalizeEpsilon) : 1);
  }
};

struct RouteJob {
  ConstMatrix logits;
  ConstMatrix bias;
  ConstMatrix given;
  Matrix weights;
  Matrix ids;
  Weighing weighing;
  int32_t groups;
  int32_t group_size;
  int32_t top_groups;
  int32_t group_top;

  [[nodiscard]] TOKENYARD_INLINE int32_t num_experts() const {
    return static_cast<int32_t>(logits.cols);
  }
  [[nodiscard]] TOKENYARD_INLINE int32_t k() const { return static_cast<int32_t>(ids.cols); }
  [[nodiscard]] TOKENYARD_INLINE bool ranks_by_score() const {
    return bias.data != nullptr || groups > 1;
  }

  /// When the best logits are renormalised, softmax's total cancels, and the epsilon is below the
  /// last bit of their sum. Given ids that hold the best are weighed that way too, so that a replay
  /// has the bits of the routing that it repeats.
  [[nodiscard]] TOKENYARD_INLINE bool needs_softmax_sums() const {
    return weighing.score == Score::kSoftmax && (!weighing.renormalize || ranks_by_score());
  }

  /// An id that int32 cannot hold must not wrap around into a valid one.
  [[nodiscard]] TOKENYARD_INLINE int32_t given_id(int64_t token, int32_t choice) const {
    const int64_t id = integer_at(given, token, choice);
    return id == static_cast<int32_t>(id) ? static_cast<int32_t>(id) : -1;
  }
};

struct RouteBackwardJob {
  ConstMatrix grad_weights;
  ConstMatrix logits;
  ConstMatrix ids;
  Matrix grad_logits;
  Weighing weighing;
};

}  // namespace tokenyard::detail
