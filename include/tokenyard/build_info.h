#pragma once

#include <string_view>

namespace tokenyard {

struct BuildInfo {
  std::string_view version;
  /// These are compute capabilities joined by commas, such as "80,90". A CPU-only build has none.
  std::string_view cuda_architectures;
  /// The CPU kernels use this instruction set: "baseline", "avx2", "avx512", "avx512_bf16", "amx"
  /// or "neon".
  std::string_view cpu_isa;
  /// This is TOKENYARD_GEMM: "auto", "portable" or "torch".
  std::string_view gemm = "auto";
};

BuildInfo build_info();

}  // namespace tokenyard
