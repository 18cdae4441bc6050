// Replaces each stride that a caller has left at kDense by its value.
#pragma once

#include <cstdint>

#include "core/common.h"
#include "tokenyard/experts.h"

namespace tokenyard::detail {

/// Shapes have not been checked yet, so an overflow gives a negative stride, which checks refuse.
inline int64_t stride_or_dense(int64_t stride, int64_t count, int64_t inner_stride) {
  if (stride != kDense) return stride;
  return __builtin_mul_overflow(count, inner_stride, &stride) ? -1 : stride;
}

/// Returns the stride between matrices like `first`.
inline int64_t expert_stride_of(const ConstMatrix& first, int64_t stride) {
  return stride_or_dense(stride, first.rows, first.stride);
}

template <class Void>
FactorView<Void> with_strides(FactorView<Void> factor) {
  factor.row_stride = stride_or_dense(factor.row_stride, factor.cols, factor.col_stride);
  factor.expert_stride =
      greater(stride_or_dense(factor.expert_stride, factor.rows, factor.row_stride),
              stride_or_dense(factor.expert_stride, factor.cols, factor.col_stride));
  return factor;
}

inline ExpertLinear with_strides(ExpertLinear linear) {
  linear.expert_stride = expert_stride_of(linear.weight, linear.expert_stride);
  if (auto& lora = linear.lora) *lora = {with_strides(lora->a), with_strides(lora->b), lora->scale};
  return linear;
}

inline LinearGradients with_strides(LinearGradients out) {
  out.expert_stride = expert_stride_of(out.weight.value_or(Matrix()), out.expert_stride);
  if (out.lora_a) out.lora_a = with_strides(*out.lora_a);
  if (out.lora_b) out.lora_b = with_strides(*out.lora_b);
  return out;
}

}  // namespace tokenyard::detail
