// These are the loops of the router's losses over one token's experts. kernels.h says what they do.
#pragma once

#include "core/route/token_losses.h"
#include "cpu/simd/scores.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

struct VectorToken {
  using Value = Floats;
  using Scalar = float;

  const LossArgs& args;

  static Floats exp(Floats x) { return exponential(x); }
  static float log(float x) { return __builtin_logf(x); }
  static Floats sigmoid(Floats x) { return TOKENYARD_ISA::sigmoid(x); }
  static Floats softplus(Floats x) { return TOKENYARD_ISA::softplus(x); }
  static Floats sqrt(Floats x) { return square_root(x); }
  static float sum(Floats x) { return total<float>(x); }
  static float max(Floats x) { return largest_lane(x); }

  void for_each(auto visit) const {
    for (int expert = 0; expert < args.count; expert += kLanes) visit(expert);
  }
  [[nodiscard]] Floats logit(int expert) const { return load<Floats>(args.logits + expert); }
  [[nodiscard]] Floats demand(int expert) const { return load<Floats>(args.demand + expert); }
};

inline Losses<float> loss_terms(const LossArgs& args) {
  return TokenLosses(VectorToken{args}, args.score).terms();
}

inline void loss_gradient(const LossArgs& args, Losses<float> grads, float* out) {
  TokenLosses(VectorToken{args}, args.score).differentiate(grads, [&](int expert, Floats grad) {
    store(out + expert, grad);
  });
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
