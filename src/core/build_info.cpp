#include "tokenyard/build_info.h"

#include "core/choice/choice.h"
#include "cpu/runtime/isa.h"

namespace tokenyard {

BuildInfo build_info() {
  return {TOKENYARD_VERSION, TOKENYARD_CUDA_ARCHITECTURES, detail::cpu::isa().name,
          detail::kGemmOverrides.at(static_cast<size_t>(detail::gemm_override()))};
}

}  // namespace tokenyard
