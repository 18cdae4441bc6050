#include "cpu/simd/kernels.h"

#include "cpu/simd/activation.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/panels.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/scores.h"
#include "cpu/simd/stream.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

template <class Format>
constexpr RowKernels row_kernels() {
  RowKernels kernels{sum<Format>, scale<Format>,     stream_scaled<Format>,
                     dot<Format>, to_floats<Format>, from_floats<Format>};
  if constexpr (sizeof(typename Format::Element) <= 4) {
    kernels.multiply = multiply<Format>;
    kernels.multiply_transposed = multiply_transposed<Format>;
  }
  return kernels;
}

constexpr Kernels kKernels{
    .rows = {row_kernels<Float16>(), row_kernels<BFloat16>(), row_kernels<Float32>(),
             row_kernels<Float64>()},
    .stream_bytes = stream_bytes,
    .fence = fence,
    .largest_magnitude = largest_magnitude,
    .to_e4m3 = to_e4m3,
    .scores = {softmax, sigmoids, sqrt_softplus},
    .make_keys = make_keys,
    .top_k = top_k,
    .decode_runs = {decode_runs<Fp8Codes>, decode_runs<Mxfp4Codes>, decode_runs<Int4Codes>},
    .multiply_panels = {multiply_panels<float, Floats>, multiply_panels<double, Doubles>},
    .activate = activate,
    .activate_backward = activate_backward,
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
