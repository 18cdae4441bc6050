#include "cpu/runtime/isa.h"

#include <cstdlib>
#include <string>
#include <vector>

#include "core/check.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenyard::detail::cpu {
namespace {

struct Candidate {
  Isa isa;
  bool is_supported;
};

#if defined(__x86_64__)
/// Linux gives a process the tile registers only if it asks, and may refuse.
bool may_use_amx() {
  constexpr unsigned kBFloat16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

/// These go from the plainest to the best.
std::vector<Candidate> candidates() {
  std::vector<Candidate> all = {{{"baseline", &simd::baseline::kKernels}, true}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C) != 0;
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  all.push_back({{"avx2", &simd::avx2::kKernels}, avx2});
  all.push_back({{"avx512", &simd::avx512::kKernels}, avx2 && avx512});
  const bool pairs = avx2 && avx512 && __builtin_cpu_supports("avx512bf16");
  all.push_back({{"avx512_bf16", &simd::avx512::kKernels, &simd::avx512_bf16::kKernels,
                  &simd::avx512_bf16::kPackedStreams},
                 pairs});
  all.push_back({{"amx", &simd::avx512::kKernels, &simd::amx::kKernels}, pairs && may_use_amx()});
#elif defined(__aarch64__)
  all.push_back({{"neon", &simd::baseline::kKernels}, true});
#endif
  return all;
}

Isa choose() {
  const char* variable = std::getenv("TOKENYARD_CPU_ISA");
  const std::string_view wanted = variable != nullptr ? variable : "";
  Isa best{};
  std::string supported;
  bool is_known = false;
  for (const auto& [candidate, is_supported] : candidates()) {
    is_known |= candidate.name == wanted;
    if (!is_supported) continue;
    if (candidate.name == wanted) return candidate;
    best = candidate;
    supported.append(supported.empty() ? "" : ", ").append(candidate.name);
  }
  if (wanted.empty()) return best;
  Check("tokenyard")
      .fail("TOKENYARD_CPU_ISA is '", wanted,
            is_known ? "', which this CPU lacks" : "', which is unknown",
            ". Unset it, or use one of: ", supported);
}

}  // namespace

const Isa& isa() {
  static const Isa chosen = choose();
  return chosen;
}

}  // namespace tokenyard::detail::cpu
