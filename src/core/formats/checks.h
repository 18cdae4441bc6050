#pragma once

#include <cstdint>

#include "core/check.h"
#include "core/formats/packed.h"

namespace tokenyard::detail {

Packed checked_packed(const Check& check, Check::Name name, const QuantizedWeight& weight,
                      int64_t num_experts);

}  // namespace tokenyard::detail
