// These are the activation's loops. kernels.h says what each one does.
#pragma once

#include "core/gemm/formulas.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/math.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

struct VectorMath {
  using Value = Floats;
  using Scalar = float;

  static Floats sigmoid(Floats x) { return TOKENYARD_ISA::sigmoid(x); }

  /// This is Abramowitz and Stegun's formula 7.1.26, which is within 1e-7 of the distribution.
  static void normal(Floats x, Floats& cdf, Floats& pdf) {
    const Floats bell = exponential(x * x * -0.5F);
    const Floats t = 1 / (1 + magnitude(x) * (0.3275911F * 0.70710678F));
    const Floats tail =
        0.5F * bell * t *
        polynomial(t, {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F});
    cdf = x > 0 ? 1 - tail : tail;
    pdf = bell * 0.39894228F;
  }
};

inline void activate(const Activation& activation, float* gate, const float* up, int count) {
  const Formulas<VectorMath> formulas(activation);
  formulas.visit_kind([&](auto kind) {
    for (int i = 0; i < count; i += kLanes)
      store(gate + i, formulas.forward(kind, load<Floats>(gate + i), load<Floats>(up + i)));
  });
}

inline float activate_backward(const Activation& activation, float weight, float* gate, float* up,
                               float* grad, int count) {
  const Formulas<VectorMath> formulas(activation);
  Floats dot{};
  formulas.visit_kind([&](auto kind) {
    for (int i = 0; i < count; i += kLanes) {
      const auto gradients = formulas.backward(kind, load<Floats>(gate + i), load<Floats>(up + i),
                                               load<Floats>(grad + i), weight);
      dot += lane_numbers() + i < count ? gradients.weight : Floats{};
      store(gate + i, gradients.gate);
      store(up + i, gradients.up);
      store(grad + i, gradients.weighted);
    }
  });
  return total<float>(dot);
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
