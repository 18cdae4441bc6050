#include "cuda/gemm/portable/kernel.cuh"

namespace tokenyard::detail::cuda {

void portable::gemm(const Cuda& device, Half, const GemmJob& job) {
  launch_half_gemm<Half>(device, job);
}

}  // namespace tokenyard::detail::cuda
