#include "cpu/simd/kernels.h"

#include "cpu/simd/rows.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

template <class Format>
constexpr RowKernels kRowKernels{sum<Format>, scale<Format>, stream_scaled<Format>, dot<Format>};

constexpr Kernels kKernels{
    .rows = {kRowKernels<Float16>, kRowKernels<BFloat16>, kRowKernels<Float32>,
             kRowKernels<Float64>},
    .stream_bytes = stream_bytes,
    .fence = fence,
};

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
