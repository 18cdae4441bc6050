// These turn floats into unsigned keys in the same order, with NaN lowest and both zeros equal.
#pragma once

#include "core/common.h"

namespace tokenyard::detail {

/// This is below every float's key, NaN's included.
constexpr uint32_t kExcludedKey = 0;
constexpr uint32_t kNanKey = 1;

template <class Key, class Float>
TOKENYARD_INLINE Key key_with_bits(Float value) {
  using Signed = std::make_signed_t<Key>;
  constexpr int kTop = sizeof(Key) * 8 - 1;
  const auto bits = bits_as<Signed>(value + 0);  // Adding turns -0 into +0.
  const Key key = static_cast<Key>(bits) ^ (static_cast<Key>(bits >> kTop) | Key{1} << kTop);
  return value == value ? key : kNanKey;  // NOLINT(misc-redundant-expression)
}

TOKENYARD_INLINE uint32_t key_of(float value) { return key_with_bits<uint32_t>(value); }
TOKENYARD_INLINE uint64_t key_of(double value) { return key_with_bits<uint64_t>(value); }

TOKENYARD_INLINE float value_of(uint32_t key) {
  return bits_as<float>(key >> 31 != 0 ? key & 0x7fffffffU : ~key);
}

}  // namespace tokenyard::detail
