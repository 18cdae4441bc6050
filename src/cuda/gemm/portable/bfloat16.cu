#include "cuda/gemm/portable/kernel.cuh"

namespace tokenyard::detail::cuda {

void portable::gemm(const Cuda& device, BFloat16, const GemmJob& job) {
  launch_half_gemm<BFloat16>(device, job);
}

}  // namespace tokenyard::detail::cuda
