// The activations and their slopes are written here once for scalars and for SIMD vectors.
//
// `Math` supplies the types Value and Scalar, sigmoid(x), and normal(x, cdf, pdf). Everything here
// is a member of a template on it, so each instruction set's copy has its own name.
#pragma once

#include "core/inline.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

template <class Math>
class Formulas {
 public:
  using Value = typename Math::Value;
  using Scalar = typename Math::Scalar;
  using Kind = Activation::Kind;

  /// The backward pass makes these of one column of weight * activation(gate, up).
  struct Gradients {
    Value gate;
    Value up;
    Value weight;    // This is the column's share.
    Value weighted;  // This is the product itself, which the next weight's gradient needs.
  };

  /// kIsPlain is for a gate and nothing else: no limit, offset or alpha.
  template <Kind kKind, bool kIsPlain = false>
  struct Tag {};
  using Swiglu = Tag<Kind::kSilu, true>;

  TOKENYARD_INLINE explicit Formulas(const Activation& activation)
      : kind_(activation.kind),
        is_gated_(activation.layout != Activation::Layout::kUngated),
        alpha_(static_cast<Scalar>(activation.alpha)),
        limit_(static_cast<Scalar>(is_gated_ ? activation.limit : __builtin_huge_val())),
        up_offset_(static_cast<Scalar>(activation.up_offset)) {}

  [[nodiscard]] TOKENYARD_INLINE bool is_swiglu() const {
    return kind_ == Kind::kSilu && is_gated_ && alpha_ == 1 && up_offset_ == 0 &&
           limit_ == static_cast<Scalar>(__builtin_huge_val());
  }

  /// This calls visit(tag), for the functions below, or does nothing for an unknown kind. That
  /// keeps the branch on the kind out of the loops. Most models use plain SwiGLU, which takes half
  /// the work.
  TOKENYARD_CALLS_ANY
  template <class Visit>
  TOKENYARD_INLINE void visit_kind(Visit visit) const {
    switch (kind_) {
      case Kind::kSilu:
        return is_swiglu() ? visit(Swiglu{}) : visit(Tag<Kind::kSilu>{});
      case Kind::kGelu:
        return visit(Tag<Kind::kGelu>{});
      case Kind::kGeluTanh:
        return visit(Tag<Kind::kGeluTanh>{});
      case Kind::kRelu:
        return visit(Tag<Kind::kRelu>{});
      case Kind::kRelu2:
        return visit(Tag<Kind::kRelu2>{});
    }
  }

  /// `up` is not used if there is no gate. NaN passes through.
  template <class KindTag>
  TOKENYARD_INLINE Value forward(KindTag tag, Value gate, Value up) const {
    return apply(tag, gate, up).value;
  }

  /// `grad` is the gradient of the weighted result.
  template <class KindTag>
  TOKENYARD_INLINE Gradients backward(KindTag tag, Value gate, Value up, Value grad,
                                      Scalar weight) const {
    const Result result = apply(tag, gate, up);
    const Value weighted = grad * weight;
    return {weighted * result.by_gate, weighted * result.by_up, grad * result.value,
            result.value * weight};
  }

 private:
  /// This is a result, and its derivatives by gate and by up.
  struct Result {
    Value value;
    Value by_gate;
    Value by_up;
  };

  template <Kind kKind, bool kIsPlain>
  TOKENYARD_INLINE Result apply(Tag<kKind, kIsPlain>, Value gate, Value up) const {
    Value slope;
    if constexpr (kIsPlain) {
      const Value value = function<kKind>(gate, 1, slope);
      return {value * up, slope * up, value};
    } else {
      const Value zero{};
      const Value limit = zero + limit_;
      const Value value = function<kKind>(gate > limit ? limit : gate, alpha_, slope);
      if (!is_gated_) return {value, slope, zero};
      const Value below = up > limit ? limit : up;
      const Value clamped = below < -limit ? -limit : below;
      const Value factor = clamped + up_offset_;
      return {value * factor, gate > limit ? zero : slope * factor, clamped == up ? value : zero};
    }
  }

  template <Kind kKind>
  TOKENYARD_INLINE static Value function(Value x, Scalar alpha, Value& slope) {
    const Value zero{};
    if constexpr (kKind == Kind::kSilu) {
      return times_sigmoid(x, x * alpha, zero + alpha, slope);
    } else if constexpr (kKind == Kind::kGeluTanh) {
      constexpr auto kLinear = static_cast<Scalar>(1.5957691216057308);  // This is 2 sqrt(2 / pi).
      constexpr auto kCubic = static_cast<Scalar>(1.5957691216057308 * 0.044715);
      return times_sigmoid(x, x * (x * x * kCubic + kLinear), x * x * (3 * kCubic) + kLinear,
                           slope);
    } else if constexpr (kKind == Kind::kGelu) {
      Value cdf;
      Value pdf;
      Math::normal(x, cdf, pdf);
      slope = cdf + x * pdf;
      return x * cdf;
    } else {
      static_assert(kKind == Kind::kRelu || kKind == Kind::kRelu2, "this kind has no formula");
      const Value positive = x < zero ? zero : x;
      slope = kKind == Kind::kRelu2 ? positive + positive : x > zero ? zero + 1 : zero;
      return kKind == Kind::kRelu2 ? positive * positive : positive;
    }
  }

  TOKENYARD_INLINE static Value times_sigmoid(Value x, Value inner, Value inner_slope,
                                              Value& slope) {
    const Value s = Math::sigmoid(inner);
    slope = s + x * s * (1 - s) * inner_slope;
    return x * s;
  }

  Kind kind_;
  bool is_gated_;
  Scalar alpha_;
  Scalar limit_;
  Scalar up_offset_;
};

}  // namespace tokenyard::detail
