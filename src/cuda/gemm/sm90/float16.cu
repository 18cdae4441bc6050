#include "cuda/gemm/sm90/kernel.cuh"

namespace tokenyard::detail::cuda {

void sm90::gemm(const Cuda& device, Half, const GemmJob& job) { launch_gemm<Half>(device, job); }

}  // namespace tokenyard::detail::cuda
