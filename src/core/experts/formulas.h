// The activations and their slopes, written once for scalars and for SIMD vectors.
//
// `Math` supplies the types Value and Scalar, sigmoid(x), and normal(x, cdf, pdf). Everything here
// is a member of a template on it, so each instruction set's copy has its own name.
#pragma once

#include "core/inline.h"
#include "tokenyard/activation.h"

namespace tokenyard::detail {

/// Stands for no activation at all, which is not a kind that a caller can ask for.
constexpr auto kIdentity = static_cast<Activation::Kind>(255);

constexpr Activation kNoActivation{.kind = kIdentity, .layout = Activation::Layout::kUngated};

template <class Math>
class Formulas {
 public:
  using Value = typename Math::Value;
  using Scalar = typename Math::Scalar;
  using Kind = Activation::Kind;

  /// A result, and its derivatives by gate and by up.
  struct Result {
    Value value;
    Value by_gate;
    Value by_up;
  };

  template <Kind kKind>
  struct Tag {
    static constexpr Kind kValue = kKind;
  };

  TOKENYARD_INLINE explicit Formulas(const Activation& activation)
      : kind_(activation.kind),
        is_gated_(activation.layout != Activation::Layout::kUngated),
        alpha_(static_cast<Scalar>(activation.alpha)),
        limit_(static_cast<Scalar>(is_gated_ ? activation.limit : __builtin_huge_val())),
        up_offset_(static_cast<Scalar>(activation.up_offset)) {}

  /// Calls visit(tag), for apply(). This keeps the branch on the kind out of the loops.
  TOKENYARD_CALLS_ANY
  template <class Visit>
  TOKENYARD_INLINE void visit_kind(Visit visit) const {
    switch (kind_) {
      case Kind::kSilu:
        return visit(Tag<Kind::kSilu>{});
      case Kind::kGelu:
        return visit(Tag<Kind::kGelu>{});
      case Kind::kGeluTanh:
        return visit(Tag<Kind::kGeluTanh>{});
      case Kind::kRelu:
        return visit(Tag<Kind::kRelu>{});
      case Kind::kRelu2:
        return visit(Tag<Kind::kRelu2>{});
    }
    visit(Tag<kIdentity>{});
  }

  /// `up` is not used if there is no gate. NaN passes through.
  template <class KindTag>
  TOKENYARD_INLINE Result apply(KindTag, Value gate, Value up) const {
    const Value zero{};
    const Value limit = zero + limit_;
    Value slope;
    const Value value = function<KindTag::kValue>(gate > limit ? limit : gate, slope);
    if (!is_gated_) return {value, slope, zero};
    const Value below = up > limit ? limit : up;
    const Value clamped = below < -limit ? -limit : below;
    const Value factor = clamped + up_offset_;
    return {value * factor, gate > limit ? zero : slope * factor, clamped == up ? value : zero};
  }

 private:
  template <Kind kKind>
  TOKENYARD_INLINE Value function(Value x, Value& slope) const {
    const Value zero{};
    if constexpr (kKind == Kind::kSilu) {
      return times_sigmoid(x, x * alpha_, zero + alpha_, slope);
    } else if constexpr (kKind == Kind::kGeluTanh) {
      constexpr auto kLinear = static_cast<Scalar>(1.5957691216057308);  // 2 sqrt(2 / pi)
      constexpr auto kCubic = static_cast<Scalar>(1.5957691216057308 * 0.044715);
      return times_sigmoid(x, x * (x * x * kCubic + kLinear), x * x * (3 * kCubic) + kLinear,
                           slope);
    } else if constexpr (kKind == Kind::kGelu) {
      Value cdf;
      Value pdf;
      Math::normal(x, cdf, pdf);
      slope = cdf + x * pdf;
      return x * cdf;
    } else if constexpr (kKind == kIdentity) {
      slope = zero + 1;
      return x;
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
