#include "cpu/simd/kernels.h"

#include "cpu/simd/activation.h"
#include "cpu/simd/floats.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/scores.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

template <class Format>
constexpr RowKernels kRowKernels{sum<Format>, scale<Format>,     stream_scaled<Format>,
                                 dot<Format>, to_floats<Format>, from_floats<Format>};

constexpr Kernels kKernels{
    .rows = {kRowKernels<Float16>, kRowKernels<BFloat16>, kRowKernels<Float32>,
             kRowKernels<Float64>},
    .stream_bytes = stream_bytes,
    .fence = fence,
    .scores = {softmax, sigmoids, sqrt_softplus},
    .make_keys = make_keys,
    .top_k = top_k,
    .activate = activate,
    .activate_backward = activate_backward,
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
