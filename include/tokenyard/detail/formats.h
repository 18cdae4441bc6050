// What the binding needs to know of a packed format. Private: it may change in any release.
#pragma once

#include "tokenyard/quantized.h"

namespace tokenyard::detail {

int codes_per_byte(WeightFormat format);

}  // namespace tokenyard::detail
