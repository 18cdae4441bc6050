#include "core/backend.h"
#include "cuda/gemm/kernels.h"

namespace tokenyard::detail {

void backend::gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  if (kernel == Kernel::kReorder) return cuda::reorder(device, job);
  if (kernel == Kernel::kRound) return cuda::round_rows(device, job);
  const bool is_reordered = job.rows_order != KOrder{} || job.out_order != KOrder{};
  if (is_reordered && kernel != Kernel::kSm90PackedGemm) lacks_form(kernel);
  visit_float(job.dtype(), [&]<class T>(T) {
    if constexpr (TOKENYARD_HAS_SM90 && sizeof(T) == 2) {
      if (kernel == Kernel::kSm90Gemm) return cuda::sm90_gemm<T>(device, job, kernel);
      if (kernel == Kernel::kSm90Fp8Gemm) return cuda::sm90_fp8_gemm<T>(device, job, kernel);
      if (kernel == Kernel::kSm90PackedGemm) {
        return visit_format(job.linear.packed.format, [&]<class Format>(Format) {
          cuda::sm90_packed_gemm<T, Format>(device, job, kernel);
        });
      }
    }
    cuda::portable_gemm<T>(device, job, kernel);
  });
}

}  // namespace tokenyard::detail
