// The GEMM kernels, each in a file of its own, so that they compile side by side.
#pragma once

#include "core/gemm/job.h"
#include "core/gemm/stream_job.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

/// The second argument only says which element type.
namespace portable {
void gemm(const Cuda& device, Half, const GemmJob& job);
void gemm(const Cuda& device, BFloat16, const GemmJob& job);
void gemm(const Cuda& device, float, const GemmJob& job);
void gemm(const Cuda& device, double, const GemmJob& job);
}  // namespace portable

namespace sm90 {
void gemm(const Cuda& device, Half, const GemmJob& job);
void gemm(const Cuda& device, BFloat16, const GemmJob& job);
/// For a job whose `team` is kWideTeamGroups.
void stream_wide_teams(const Cuda& device, StreamJob job);
}  // namespace sm90

}  // namespace tokenyard::detail::cuda
