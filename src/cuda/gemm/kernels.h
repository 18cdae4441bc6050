// These launch the GEMM and stream kernels. src/CMakeLists.txt makes a source file for each dtype
// and format, so that they compile side by side.
#pragma once

#include "core/choice/kernel.h"
#include "core/gemm/job.h"
#include "core/gemm/stream_job.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

template <class T>
void portable_gemm(const Cuda& device, const GemmJob& job, Kernel kernel);
template <class T>
void sm90_gemm(const Cuda& device, const GemmJob& job, Kernel kernel);
template <class T, class Format>
void sm90_packed_gemm(const Cuda& device, const GemmJob& job, Kernel kernel);
template <class T>
void sm90_fp8_gemm(const Cuda& device, const GemmJob& job, Kernel kernel);
/// This writes the job's rows to `rounded_out`.
void round_rows(const Cuda& device, const GemmJob& job);
/// This writes the job's rows to `out`, in `out_order`.
void reorder(const Cuda& device, const GemmJob& job);

template <class T>
void dense_stream(const Cuda& device, const StreamJob& job, Kernel kernel);
template <class T, class Format>
void packed_stream(const Cuda& device, const StreamJob& job, Kernel kernel);
template <class T, class Format>
void wide_team_stream(const Cuda& device, const StreamJob& job, Kernel kernel);

}  // namespace tokenyard::detail::cuda
