// This zeroes a buffer's padding rows, and nothing else.
#include "core/backend.h"
#include "cuda/move/padding.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

template <bool kAligned>
__global__ void __launch_bounds__(kRowThreads) padding_kernel(RowMap row_map, Matrix bytes) {
  zero_padding<uint8_t, kAligned>(bytes, row_map, gridDim.x, [](int64_t) {});
}

}  // namespace
}  // namespace cuda

void backend::zero_padding(const Cuda& device, const RowMap& row_map, const Matrix& rows) {
  using namespace cuda;
  const Matrix bytes = as_bytes(rows);
  visit_alignment({bytes}, [&](auto aligned) {
    launch<padding_kernel<decltype(aligned)::value>>(device, count_padding_blocks(rows.rows),
                                                     kRowThreads, row_map, bytes);
  });
}

}  // namespace tokenyard::detail
