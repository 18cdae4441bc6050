// These do the drop-ins' index work. Unless a kernel says otherwise, a thread writes one element.
#include "core/backend.h"
#include "cuda/common/grid.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/common/tuning.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// A row that two slots claim goes to the later one, as on the CPU.
__global__ void __launch_bounds__(kIndexThreads) destinations_kernel(DestinationsJob job) {
  const int64_t slot = grid_index();
  const int64_t k = job.dest_idx.rows;
  await_inputs();
  if (slot >= k * job.dest_idx.cols) return;
  const int32_t row = job.row(slot / k, slot % k);
  job.rows[slot] = row;
  if (row >= 0) atomicMax(&job.sources[row], static_cast<int32_t>(slot));
}

/// `parts` blocks share the chunk in each place. Each of their warps first adds up for itself where
/// that chunk starts, before and after the move.
__global__ void __launch_bounds__(kIndexThreads) chunks_kernel(ChunksJob job, uint32_t parts) {
  const int64_t place = blockIdx.x / parts;
  await_inputs();
  const int32_t chunk = job.chunk_at(place);
  int64_t token = 0;
  int64_t row = 0;
  for (int64_t i = threadIdx.x % kWarp; i < chunk; i += kWarp) token += job.size(i);
  for (int64_t i = threadIdx.x % kWarp; i < place; i += kWarp) row += job.size(job.chunk_at(i));
  for (int mask = kWarp / 2; mask > 0; mask /= 2) {
    token += shuffle_xor(token, mask);
    row += shuffle_xor(row, mask);
  }
  const int64_t step = int64_t{parts} * kIndexThreads;
  const int64_t size = job.size(chunk);
  for (int64_t i = grid_index() % step; i < size; i += step) job.assign_row(token + i, row + i);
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
  for (int32_t choice = 0; choice < job.row_map.k; ++choice) {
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

void backend::plan_from_destinations(const Cuda& device, const DestinationsJob& job) {
  cuda::launch_blank(device, {job.sources, job.num_rows});
  cuda::launch_per_element<cuda::destinations_kernel>(device, job.dest_idx, job);
}

void backend::plan_from_chunks(const Cuda& device, const ChunksJob& job) {
  cuda::launch_blank(device, {job.rows, job.num_rows});
  cuda::launch_blank(device, {job.sources, job.num_rows});
  const int64_t parts =
      ceil_div(device_info().blocks_to_fill(), greater<int64_t>(job.order.rows, 1));
  cuda::launch<cuda::chunks_kernel>(device, job.order.rows * parts, cuda::kIndexThreads, job,
                                    static_cast<uint32_t>(parts));
}

void backend::pick_scores(const Cuda& device, const ScoresJob& job) {
  cuda::launch_per_element<cuda::pick_kernel>(device, job.out, job);
}

void backend::place_scores(const Cuda& device, const ScoresJob& job) {
  cuda::launch_per_element<cuda::place_kernel>(device, job.out, job);
}

}  // namespace tokenyard::detail
