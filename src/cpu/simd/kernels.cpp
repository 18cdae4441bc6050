#include "cpu/simd/kernels.h"

#include "cpu/simd/activation.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/losses.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/stream.h"
#include "cpu/simd/words.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

template <class Format>
constexpr RowKernels row_kernels() {
  return {sum<Format>, scale<Format>,     scale_non_temporal<Format>,
          dot<Format>, to_floats<Format>, from_floats<Format>};
}

template <class Format>
constexpr ProductKernels product_kernels() {
  using Wide = typename Format::Wide;
  ProductKernels kernels{
      .values_per_word = 1,
      .stores_words = Format::kParts == 1,
      .block_lines = kBlockLines,
      .to_words = to_words<Format>,
      .to_strips = to_strips<Format>,
      .transpose = transpose<Wide>,
      .multiply_panel = multiply_panel<PlainProducts<Wide, typename Format::Vector>>};
  if constexpr (sizeof(Wide) == 4) {
    kernels.stream = stream<WidenedDots<Format>>;
    kernels.stream_transposed = stream_transposed<Format>;
    kernels.dequantize = kDequantize<ExactWriter<Format>>;
  }
  return kernels;
}

constexpr Kernels kKernels{
    .rows = {row_kernels<Float16>(), row_kernels<BFloat16>(), row_kernels<Float32>(),
             row_kernels<Float64>()},
    .products = {product_kernels<Float16>(), product_kernels<BFloat16>(),
                 product_kernels<Float32>(), product_kernels<Float64>()},
    .copy_non_temporal = copy_non_temporal,
    .fence = fence,
    .largest_magnitude = largest_magnitude,
    .to_e4m3 = to_e4m3,
    .scores = {softmax, sigmoids, sqrt_softplus},
    .make_keys = make_keys,
    .top_k = top_k,
    .loss_terms = loss_terms,
    .loss_gradient = loss_gradient,
    .byte_scales =
        by_format(Formats{}, []<class F>(F) { return kWidenBytes<typename F::ByteScale>; }),
    .dequantize_any = by_format(Formats{}, []<class F>(F) { return &dequantize_any<F>; }),
    .stream_packed = &kPackedStreams,
    .activate = activate,
    .activate_backward = activate_backward,
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
