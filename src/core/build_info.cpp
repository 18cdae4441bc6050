#include "tokenyard/build_info.h"

#include "core/gemm/choice.h"
#include "cpu/runtime/isa.h"

namespace tokenyard {

BuildInfo build_info() {
  return {TOKENYARD_VERSION, TOKENYARD_CUDA_ARCHITECTURES, detail::cpu::isa().name,
          name_of(detail::gemm_override())};
}

}  // namespace tokenyard
