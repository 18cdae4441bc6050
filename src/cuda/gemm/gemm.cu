#include "core/backend.h"
#include "cuda/gemm/kernels.h"

namespace tokenyard::detail {

void backend::gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  visit_float(job.dtype(), [&]<class T>(T) {
    if constexpr (TOKENYARD_HAS_SM90 && sizeof(T) == 2) {
      if (kernel == Kernel::kSm90Gemm || kernel == Kernel::kSm90PackedGemm)
        return cuda::sm90_gemm<T>(device, job, kernel);
    }
    cuda::portable_gemm<T>(device, job, kernel);
  });
}

}  // namespace tokenyard::detail
