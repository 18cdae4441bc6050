// One token's part in the router's losses is written here once, for scalars, warps and SIMD
// vectors.
//
// Its balance term is the mean of the experts' demand, weighted by its scores. Its z term is the
// square of its logits' log-sum-exp.
//
// A `Token` supplies the types Value and Scalar, and the functions exp, log, sigmoid, softplus and
// sqrt. Its for_each(visit) calls visit(expert) for each place at which logit(expert) and
// demand(expert) give a Value. Its sum and max turn those Values into one Scalar.
#pragma once

#include "core/inline.h"
#include "tokenyard/detail/router_losses.h"

namespace tokenyard::detail {

template <class Token>
class TokenLosses {
 public:
  using Value = typename Token::Value;
  using Scalar = typename Token::Scalar;

  TOKENYARD_BACKEND_INLINE TokenLosses(const Token& token, Score score)
      : token_(token), score_(score) {
    Value largest = Value{} - kInfinity;
    token.for_each([&](int expert) {
      const Value logit = token.logit(expert);
      largest = logit > largest ? logit : largest;
    });
    if (const Scalar top = Token::max(largest); -kInfinity < top && top < kInfinity) shift_ = top;

    Value powers{};
    Value scores{};
    Value demands{};
    token.for_each([&](int expert) {
      const Expert own = at(expert);
      powers += own.power, scores += own.score, demands += own.score * token.demand(expert);
    });
    total_power_ = Token::sum(powers);
    total_score_ = Token::sum(scores);
    mean_demand_ = Token::sum(demands) / total_score_;
    log_sum_exp_ = Token::log(total_power_) + shift_;
  }

  [[nodiscard]] TOKENYARD_BACKEND_INLINE Losses<Scalar> terms() const {
    return {mean_demand_, log_sum_exp_ * log_sum_exp_};
  }

  /// This calls write(expert, gradient) for the logits, given the gradients of the terms.
  template <class Write>
  TOKENYARD_BACKEND_INLINE void differentiate(Losses<Scalar> grads, Write write) const {
    const Scalar per_score = grads.balance / total_score_;
    const Scalar per_power = grads.z * 2 * log_sum_exp_ / total_power_;
    token_.for_each([&](int expert) {
      const Expert own = at(expert);
      // A loss that is not used adds nothing, even where it is infinite.
      Value grad{};
      if (grads.balance != 0)
        grad += per_score * own.slope * (token_.demand(expert) - mean_demand_);
      if (grads.z != 0) grad += per_power * own.power;
      write(expert, grad);
    });
  }

 private:
  static constexpr auto kInfinity = static_cast<Scalar>(__builtin_huge_val());
  /// Below this, sigmoid and softplus equal exp. So a token whose logits all lie there keeps each
  /// score's share if they are all raised to here, where they do not underflow.
  static constexpr Scalar kTinyLogit = -37;

  /// The power is exp(logit) and the slope is the score's, each times a constant of the token.
  struct Expert {
    Value power;
    Value score;
    Value slope;
  };

  [[nodiscard]] TOKENYARD_BACKEND_INLINE Expert at(int expert) const {
    const Value logit = token_.logit(expert);
    const Value power = Token::exp(logit - shift_);
    const Value raised = shift_ < kTinyLogit ? logit - shift_ + kTinyLogit : logit;
    switch (score_) {
      case Score::kSoftmax:
        return {power, power, power};
      case Score::kSigmoid: {
        const Value score = Token::sigmoid(raised);
        return {power, score, score * Token::sigmoid(-raised)};
      }
      case Score::kSqrtSoftplus:
        break;
    }
    const Value score = Token::sqrt(Token::softplus(raised));
    return {power, score, score == 0 ? score : Token::sigmoid(raised) / (2 * score)};
  }

  Token token_;
  Score score_;
  /// This is the largest logit, if that is finite.
  Scalar shift_ = 0;
  Scalar total_power_;
  Scalar total_score_;
  Scalar mean_demand_;
  Scalar log_sum_exp_;
};

}  // namespace tokenyard::detail
