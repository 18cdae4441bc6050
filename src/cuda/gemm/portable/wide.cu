#include "cuda/gemm/portable/kernel.cuh"

namespace tokenyard::detail::cuda {

void portable::gemm(const Cuda& device, float, const GemmJob& job) {
  if (!has_aligned_operands(job)) return launch_gemm<float, PlainShape, false>(device, job);
  if (job.allows_tf32) return launch_gemm<float, FloatShape, true, true>(device, job);
  launch_gemm<float, FloatShape, true>(device, job);
}

void portable::gemm(const Cuda& device, double, const GemmJob& job) {
  launch_gemm<double, PlainShape, false>(device, job);
}

}  // namespace tokenyard::detail::cuda
