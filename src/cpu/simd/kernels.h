// The innermost CPU loops make a table of functions for each instruction set.
//
// The .cpp files here are compiled once per set. They must define nothing outside that set's
// namespace, not even an inline function from a shared header: the linker keeps one copy of those,
// and could hand an AVX-512 one to a CPU without it. So they use plain pointers and builtins.
#pragma once

#include <cstdint>

#include "cpu/simd/products.h"
#include "tokenyard/activation.h"
#include "tokenyard/detail/router_losses.h"

namespace tokenyard::detail::simd {

/// Arrays of float and of keys are read and written in whole vectors of up to this many.
constexpr int kMostLanes = 16;

/// This describes a sum over some columns of up to kMaxTerms rows. "Wide" is float, or double for
/// double rows.
struct SumArgs {
  static constexpr int kMaxTerms = 16;

  int64_t width;
  int count;
  const void* rows[kMaxTerms];
  double weights[kMaxTerms];
  /// This keeps the sums between calls, in the kernel's own order. It has room for `width` rounded
  /// up to 32.
  void* carry;
  bool is_non_temporal;  // This writes past the cache, which needs a fence() afterwards.
  bool resumes;          // This starts from `carry` and not from zero.
  const void* addend;    // These optional wide values are added last.
  void* out;             // If it is null, the sums stay in `carry`.
};

/// These are for rows of one float type.
struct RowKernels {
  void (*sum)(const SumArgs& args);
  /// This writes out = weight * x.
  void (*scale)(const void* x, double weight, void* out, int64_t width);
  /// This does the same past the cache, so it needs a fence() before another thread reads `out`.
  /// Meanwhile it fetches as many columns of `upcoming`, which keeps reads and writes in flight
  /// together.
  void (*scale_non_temporal)(const void* x, double weight, void* out, int64_t width,
                             const void* upcoming);
  double (*dot)(const void* a, const void* b, int64_t width);
  ToFloats to_floats;
  void (*from_floats)(const float* in, void* row, int64_t width);
};

/// These are ProductKernels::stream for the rows from `first_row` on, in
/// Dequantizer::streamed_cols().
using PackedStreams = ByFormat<void (*)(const PackedArgs& weight, int first_row,
                                        const Widener& inputs, const StreamArgs& args)>;

/// This is one token, for the router's losses. The rest of the last vector must hold logits of
/// minus infinity, and no demand.
struct LossArgs {
  Score score;
  const float* logits;
  const float* demand;
  int count;
};

struct Kernels {
  RowKernels rows[4];  // These serve float16, bfloat16, float32 and float64.
  ProductKernels products[4];
  void (*copy_non_temporal)(const void* in, void* out, int64_t bytes);
  void (*fence)();

  /// This gives the bits of the largest magnitude. The rest of the last vector must hold zeros.
  uint32_t (*largest_magnitude)(const float* values, int count);
  /// This rounds values * factor to e4m3, to nearest even and saturating. NaN becomes 0x7f.
  void (*to_e4m3)(const float* values, float factor, uint8_t* codes, int count);

  /// These make softmax, sigmoid and sqrtsoftplus scores from logits, which may be the same array.
  void (*scores[3])(const float* logits, float* scores, int count);
  /// This makes key_of(value + bias), as in core/order.h. The rest of the last vector is excluded.
  void (*make_keys)(const float* values, const float* bias, uint32_t* keys, int count);
  /// This finds the positions of the k best keys, best first and lower first. `scratch` has room
  /// for count + 1 and `ids` for k + 1.
  void (*top_k)(const uint32_t* keys, int count, int k, int32_t* scratch, int32_t* ids);
  /// These two are TokenLosses' `terms` and `differentiate`. `out` may be the logits.
  Losses<float> (*loss_terms)(const LossArgs& args);
  void (*loss_gradient)(const LossArgs& args, Losses<float> grads, float* out);

  /// An entry is null for a format whose scales are never bytes.
  ByFormat<ToFloats> byte_scales;
  /// This dequantises any columns of a row. It may write kMostLanes more values.
  ByFormat<void (*)(const PackedArgs& weight, int row, int col, int count, float* out)>
      dequantize_any;
  const PackedStreams* stream_packed;

  /// This overwrites `gate` with the activation.
  void (*activate)(const Activation& activation, float* gate, const float* up, int count);
  /// This overwrites `gate` and `up` with their gradients, and `grad` with the activation times
  /// `weight`. It returns the weight's gradient.
  float (*activate_backward)(const Activation& activation, float weight, float* gate, float* up,
                             float* grad, int count);
};

namespace baseline {
extern const Kernels kKernels;
extern const PackedStreams kPackedStreams;
}  // namespace baseline
namespace avx2 {
extern const Kernels kKernels;
extern const PackedStreams kPackedStreams;
}  // namespace avx2
namespace avx512 {
extern const Kernels kKernels;
extern const PackedStreams kPackedStreams;
}  // namespace avx512
namespace avx512_bf16 {
extern const PackedStreams kPackedStreams;
}

}  // namespace tokenyard::detail::simd
