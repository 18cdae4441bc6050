#pragma once

#include <string_view>

namespace tokenyard {

struct BuildInfo {
  std::string_view version;
  /// Compute capabilities joined by commas, such as "80,90". Empty in a CPU-only build.
  std::string_view cuda_architectures;
  /// The instruction set that the CPU kernels use: "baseline", "avx2", "avx512", "avx512_bf16",
  /// "amx" or "neon".
  std::string_view cpu_isa;
  /// TOKENYARD_GEMM: "auto", "portable" or "torch".
  std::string_view gemm = "auto";
};

BuildInfo build_info();

}  // namespace tokenyard
