// The stream kernels for packed weights compile apart from the rest, with options of their own.
#pragma once

#include "cpu/simd/kernels.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

extern const PackedStreams kPackedStreams;

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
