// Index work for the drop-ins. In each kernel a thread writes one element of the output.
#include "core/backend.h"
#include "cuda/grid.cuh"
#include "cuda/launch.cuh"
#include "cuda/scalars.cuh"
#include "cuda/sort.h"
#include "cuda/tuning.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// A row that two slots claim goes to the later one, as on the CPU.
__global__ void __launch_bounds__(kIndexThreads) seats_kernel(SeatsJob job) {
  const int64_t slot = grid_index();
  const int64_t k = job.mask.rows;
  await_inputs();
  if (slot >= k * job.mask.cols) return;
  const int32_t row = job.row(slot / k, slot % k);
  job.rows[slot] = row;
  if (row >= 0) atomicMax(&job.sources[row], static_cast<int32_t>(slot));
}

__global__ void __launch_bounds__(kIndexThreads) pick_kernel(ScoresJob job) {
  const int64_t token = grid_index() / job.out.cols;
  const auto choice = static_cast<int32_t>(grid_index() % job.out.cols);
  await_inputs();
  if (token >= job.out.rows) return;
  const int32_t expert = job.expert(static_cast<int32_t>(token), choice);
  set_float(job.out, token, choice, expert < 0 ? 0 : float_at(job.in, token, expert));
}

__global__ void __launch_bounds__(kIndexThreads) place_kernel(ScoresJob job) {
  const int64_t token = grid_index() / job.out.cols;
  const int64_t expert = grid_index() % job.out.cols;
  await_inputs();
  if (token >= job.out.rows) return;
  double sum = 0;
  for (int32_t choice = 0; choice < job.routes.k; ++choice) {
    if (job.expert(static_cast<int32_t>(token), choice) == expert)
      sum += float_at(job.in, token, choice);
  }
  set_float(job.out, token, expert, sum);
}

template <auto Kernel, class Job>
void launch_per_element(const Cuda& device, const ConstMatrix& shape, const Job& job) {
  launch<Kernel>(device, ceil_div(shape.rows * shape.cols, kIndexThreads), kIndexThreads, job);
}

}  // namespace
}  // namespace cuda

void backend::plan_from_seats(const Cuda& device, const SeatsJob& job) {
  cuda::launch_blank(device, {job.sources, job.num_rows});
  cuda::launch_per_element<cuda::seats_kernel>(device, job.mask, job);
}

void backend::pick_scores(const Cuda& device, const ScoresJob& job) {
  cuda::launch_per_element<cuda::pick_kernel>(device, job.out, job);
}

void backend::place_scores(const Cuda& device, const ScoresJob& job) {
  cuda::launch_per_element<cuda::place_kernel>(device, job.out, job);
}

}  // namespace tokenyard::detail
