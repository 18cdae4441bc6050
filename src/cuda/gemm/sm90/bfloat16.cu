#include "cuda/gemm/sm90/kernel.cuh"

namespace tokenyard::detail::cuda {

void sm90::gemm(const Cuda& device, BFloat16, const GemmJob& job) {
  launch_gemm<BFloat16>(device, job);
}

}  // namespace tokenyard::detail::cuda
