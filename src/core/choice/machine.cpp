#include <algorithm>
#include <cstdlib>

#include "core/choice/choice.h"
#include "cpu/runtime/isa.h"

namespace tokenyard::detail {

GemmOverride gemm_override() {
  static const GemmOverride chosen = [] {
    const char* variable = std::getenv("TOKENYARD_GEMM");
    const std::string_view wanted = variable != nullptr && *variable != 0 ? variable : "auto";
    const auto* found = std::ranges::find(kGemmOverrides, wanted);
    if (found != kGemmOverrides.end())
      return static_cast<GemmOverride>(found - kGemmOverrides.begin());
    Check("tokenyard")
        .fail("TOKENYARD_GEMM is '", wanted,
              "', which is unknown. Unset it, or use one of: auto, portable, torch");
  }();
  return chosen;
}

Machine machine_of(const Device& device) {
  if (std::holds_alternative<Cuda>(device)) return {device_info(), gemm_override()};
  return {std::nullopt, gemm_override(), cpu::isa().name == "amx"};
}

}  // namespace tokenyard::detail
