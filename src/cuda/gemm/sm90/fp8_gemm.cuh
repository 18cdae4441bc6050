// FP8 products are forms of the two Hopper GEMMs.
//
// wgmma takes 8-bit operands from shared memory only if they are K-major. So forward, where the
// weights are, it is the dense kernel. The adjoint is the packed one, which transposes the weights
// on their way into registers. Both copy two codes as they would one 16-bit value.
#pragma once

#include "cuda/gemm/sm90/dense/kernel.cuh"
#include "cuda/gemm/sm90/packed/kernel.cuh"

template <class T>
void tokenyard::detail::cuda::sm90_fp8_gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  using namespace sm90;
  const auto in_pairs = [&]<class View>(const View& codes) {
    return View(codes.data, job.dtype(), codes.rows, codes.cols / 2, codes.stride / 2);
  };
  const Packed& packed = job.linear.packed;
  const bool is_linear = job.epilogue == Epilogue::kLinear;
  if (!job.rounded_rows.is_present() || !packed.is_present) lacks_form(kernel);
  GemmJob own = job;
  own.rows = in_pairs(job.rounded_rows.codes);
  if (job.linear.transposed) {
    if (!is_linear || job.is_weighted) lacks_form(kernel);
    return packed::launch_gemm<packed::Config<T, Fp8, true, true>>(device, own);
  }
  own.linear.weight = in_pairs(packed.codes), own.linear.expert_stride = packed.expert_stride / 2;
  own.rounded_out.codes = in_pairs(job.rounded_out.codes);
  if (is_linear ? job.gathers : !job.rounded_out.is_present()) lacks_form(kernel);
  is_linear ? dense::launch_gemm<T, Epilogue::kLinear, false, true>(device, own)
            : dense::launch_gemm<T, Epilogue::kActivate, false, true>(device, own);
}
