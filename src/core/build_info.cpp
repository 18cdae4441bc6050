#include "tokenyard/build_info.h"

#include "cpu/runtime/isa.h"

namespace tokenyard {

BuildInfo build_info() {
  return {TOKENYARD_VERSION, TOKENYARD_CUDA_ARCHITECTURES, detail::cpu::isa().name};
}

}  // namespace tokenyard
