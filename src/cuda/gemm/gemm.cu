#include "core/backend.h"
#include "core/gemm/choice.h"
#include "cuda/gemm/kernels.h"

namespace tokenyard::detail {

void backend::gemm(const Cuda& device, const GemmJob& job) {
  const GemmKernel kernel = choose_kernel(job, device_info(), gemm_override());
  visit_float(job.dtype(), [&](auto type) {
    switch (kernel) {
      case GemmKernel::kSm90:
        if constexpr (TOKENYARD_HAS_SM90 && sizeof(type) == 2) cuda::sm90::gemm(device, type, job);
        return;
      case GemmKernel::kPortable:
        return cuda::portable::gemm(device, type, job);
    }
  });
}

}  // namespace tokenyard::detail
