#include "tokenyard/build_info.h"

namespace tokenyard {

BuildInfo build_info() { return {TOKENYARD_VERSION, TOKENYARD_CUDA_ARCHITECTURES, "baseline"}; }

}  // namespace tokenyard
