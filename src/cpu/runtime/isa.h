#pragma once

#include <string_view>

#include "cpu/simd/kernels.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail::cpu {

struct Isa {
  std::string_view name;
  const simd::Kernels* kernels;

  /// `dtype` must be a float type.
  [[nodiscard]] const simd::RowKernels& rows(DType dtype) const {
    return kernels->rows[static_cast<int>(dtype) - static_cast<int>(DType::kFloat16)];
  }
};

/// The best instruction set of this CPU, or the one that TOKENYARD_CPU_ISA named at the first call.
/// It throws if that one is unknown or unsupported, so call it before starting threads.
const Isa& isa();

}  // namespace tokenyard::detail::cpu
