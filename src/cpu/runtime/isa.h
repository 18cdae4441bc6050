#pragma once

#include <string_view>

#include "cpu/simd/kernels.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail::cpu {

struct Isa {
  std::string_view name;
  const simd::Kernels* kernels;

  /// Unless this is null, its products of bfloat16 replace those in `kernels`.
  const simd::ProductKernels* pairs = nullptr;
  /// Likewise, these stream packed weights for bfloat16 inputs. Xeons with AMX are quicker without.
  const simd::PackedStreams* pair_streams = nullptr;

  // `dtype` must be a float type.
  [[nodiscard]] const simd::RowKernels& rows(DType dtype) const {
    return kernels->rows[index_of(dtype)];
  }
  [[nodiscard]] const simd::ProductKernels& products(DType dtype) const {
    return dtype == DType::kBFloat16 && pairs != nullptr ? *pairs
                                                         : kernels->products[index_of(dtype)];
  }
  [[nodiscard]] const simd::PackedStreams& packed_streams(DType dtype) const {
    return *(dtype == DType::kBFloat16 && pair_streams != nullptr ? pair_streams
                                                                  : kernels->stream_packed);
  }

 private:
  static int index_of(DType dtype) {
    return static_cast<int>(dtype) - static_cast<int>(DType::kFloat16);
  }
};

/// This is the best instruction set of this CPU, or the one that TOKENYARD_CPU_ISA named at the
/// first call. It throws if that one is unknown or unsupported, so call it before starting threads.
const Isa& isa();

}  // namespace tokenyard::detail::cpu
