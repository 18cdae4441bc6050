#pragma once

#include <cstdint>

#include "core/formats/packed.h"

namespace tokenyard::detail::cpu {

/// Some values of one row, in float32. `out` needs room for whole vectors.
void decode_row(const Packed& packed, int64_t expert, int32_t row, int32_t col, int count,
                float* out);

}  // namespace tokenyard::detail::cpu
