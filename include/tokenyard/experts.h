// These run the expert layer and the grouped linear layer for any batch, forward and backward.
//
// They read `rows`, `sources` and `offsets` of a plan. Products are summed in float32 (float64 for
// float64), in an order that depends on neither the batch nor the thread count.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tokenyard/activation.h"
#include "tokenyard/device.h"
#include "tokenyard/lora.h"
#include "tokenyard/matrix.h"
#include "tokenyard/plan.h"
#include "tokenyard/quantized.h"

namespace tokenyard {
namespace detail {
struct CachedWeight;
}

/// This is one linear layer of every expert.
struct ExpertLinear {
  /// This is expert 0's weight: [out, in], or [in, out] if `transposed`.
  ConstMatrix weight;
  /// This counts the elements from one expert's weight to the next.
  int64_t expert_stride = kDense;
  bool transposed = false;
  /// This is [E, out].
  std::optional<ConstMatrix> bias = std::nullopt;
  /// This lets a GPU round float32 factors to TF32, which has 10 bits of mantissa.
  bool allow_tf32 = false;
  /// If present, this is the weight, and it is frozen. `weight` then has null data, and gives only
  /// the shape [out, in] and the dtype, which is not float64.
  std::optional<QuantizedWeight> packed = std::nullopt;
  /// `expert_mlp` and `decode` take this, and `grouped_linear` refuses it.
  std::optional<LoRA> lora = std::nullopt;
  /// `ExpertCache::offload` sets this, which then is the weight.
  const detail::CachedWeight* cached = nullptr;
};

/// All weights and biases have the tokens' dtype.
struct Experts {
  int64_t count = 0;
  ExpertLinear up;    ///< H to 2I, or to I if ungated
  ExpertLinear down;  ///< I to H
  Activation activation = {};
  /// This lets Hopper round 16-bit rows to FP8 where both weights are FP8, which adds about 4% of
  /// error. With a plan it then always does, and with ids wherever that is quicker.
  bool allow_fp8 = false;
};

struct ExpertMlpOptions {
  /// These [T, H] floats join the sum.
  std::optional<ConstMatrix> add = std::nullopt;
  /// This keeps what `expert_mlp_backward` needs. It is `expert_mlp_saved_bytes` of memory on the
  /// device, 16-byte aligned. Its content is private, and it does not change the result.
  std::optional<std::span<std::byte>> saved = std::nullopt;
};

/// `num_rows` is the plan's R.
size_t expert_mlp_scratch_bytes(const Device& device, int64_t num_rows, const Experts& experts);
size_t expert_mlp_saved_bytes(int64_t num_rows, const Experts& experts);

/// out[t] gets the sum over j of weights[t, j] * down_e(activation(up_e(x[t]))), plus add[t], where
/// e is the expert of slot (t, j). A token's result has the same bits in any batch.
void expert_mlp(const Device& device, ConstMatrix x, const Plan& plan, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                const ExpertMlpOptions& options = {});

/// This is the scratch of the `expert_mlp` below, for these shapes on this device.
size_t expert_mlp_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                                const Experts& experts);

/// This is the same layer for inference, from `expert_ids` [T, k]. An id out of range is skipped.
/// It streams the weights as `decode` does where that is quicker, and otherwise makes its own plan,
/// so a token's last bits may depend on the size of its batch.
void expert_mlp(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                std::optional<ConstMatrix> add = std::nullopt);

/// An ExpertLinear's gradients go here. One that is left out costs nothing. An expert without rows
/// gets zeros.
struct LinearGradients {
  /// This is expert 0's, shaped like its weight.
  std::optional<Matrix> weight = std::nullopt;
  /// This counts the elements from one expert's to the next.
  int64_t expert_stride = kDense;
  /// This is [E, out].
  std::optional<Matrix> bias = std::nullopt;
  /// These are shaped like the factors, in any float dtype. No two elements may share memory.
  std::optional<Factor> lora_a = std::nullopt;
  std::optional<Factor> lora_b = std::nullopt;
};

struct ExpertGradients {
  std::optional<Matrix> x = std::nullopt;
  /// This has any float dtype. It is 0 for a slot without a row.
  std::optional<Matrix> weights = std::nullopt;
  LinearGradients up = {};
  LinearGradients down = {};
};

size_t expert_mlp_backward_scratch_bytes(const Device& device, int64_t num_rows,
                                         const Experts& experts);

/// This writes the gradients of an `expert_mlp` call with these arguments, whose result has the
/// gradient `grad`. That of `add` is `grad` itself. `saved` is not changed, so it may be used
/// again.
void expert_mlp_backward(const Device& device, ConstMatrix grad, ConstMatrix x, const Plan& plan,
                         ConstMatrix weights, const Experts& experts,
                         std::span<const std::byte> saved, const ExpertGradients& out,
                         Scratch scratch);

/// This is enough for `grouped_linear` and for its backward pass.
size_t grouped_linear_scratch_bytes(const Device& device, int64_t num_rows, int64_t num_experts,
                                    const ExpertLinear& linear);

/// This writes out[r] = linear_e(rows[r]) for each row r of expert e. Padding rows become zeros.
void grouped_linear(const Device& device, ConstMatrix rows, const Plan& plan,
                    const ExpertLinear& linear, Matrix out, Scratch scratch);

/// This writes the gradients of `grouped_linear`. Padding rows of `grad` may hold anything, but
/// those of `rows` must be finite, as the zeros of `dispatch` are.
void grouped_linear_backward(const Device& device, ConstMatrix grad, ConstMatrix rows,
                             const Plan& plan, const ExpertLinear& linear,
                             std::optional<Matrix> grad_rows, const LinearGradients& grad_linear,
                             Scratch scratch);

}  // namespace tokenyard
