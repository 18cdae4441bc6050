#pragma once

#include <cstdint>

#include "call.h"

/// The arguments that stand for an Activation in a schema.
#define TOKENYARD_ACTIVATION "int kind, int layout, float alpha, float limit, float up_offset"

namespace tokenyard::binding {

inline Activation activation_of(int64_t kind, int64_t layout, double alpha, double limit,
                                double up_offset) {
  const auto code = [](int64_t value) {
    return value < 0 || value > 255 ? 255 : value;
  };  // refused later
  return {static_cast<Activation::Kind>(code(kind)), static_cast<Activation::Layout>(code(layout)),
          alpha, limit, up_offset};
}

}  // namespace tokenyard::binding
