// Unpacks a batch of experts for the dense GEMM. A lane writes one vector in each of several rows,
// so a warp's stores are whole lines. Block 0 also lists the batch's tiles.
#include "core/backend.h"
#include "cuda/formats/decode.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kRows = 8;
constexpr int kValues = 8;  // in a vector

__device__ void list_tiles(const UnpackJob& job) {
  const Segment last = job.whole.segments[job.first + job.part.num_experts - 1];
  const int32_t skipped = job.whole.segments[job.first].first_tile;
  const int32_t count = last.first_tile + last.tiles() - skipped;
  for (auto i = static_cast<int32_t>(threadIdx.x); i < count; i += kThreads) {
    const Segment own = job.whole.tiles[skipped + i];
    job.part.tiles[i] = {own.expert - job.first, own.begin, own.end, own.first_tile - skipped};
  }
  if (threadIdx.x == 0) *job.part.num_tiles = count;
}

template <class T, class Format>
__global__ void __launch_bounds__(kThreads)
    unpack_kernel(UnpackJob job, uint32_t blocks_per_expert) {
  const Packed& packed = job.packed;
  const auto place = static_cast<int32_t>(blockIdx.x / blocks_per_expert);
  const int32_t expert = job.first + place;
  const uint32_t index = blockIdx.x % blocks_per_expert * kThreads + threadIdx.x;
  const uint32_t across = packed.cols / kValues;
  const auto top = static_cast<int32_t>(index / across * kRows);
  const auto col = static_cast<int32_t>(index % across * kValues);
  await_inputs();
  if (blockIdx.x == 0) list_tiles(job);
  if (job.whole.segments[expert].tiles() == 0) return;

  // The vector stands at the head of a run, whose other values are never computed.
  RunCodes<Format> codes[kRows];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const auto* words = reinterpret_cast<const uint32_t*>(
        packed.codes_of(expert, lesser(top + r, packed.rows - 1)) + col / kValues * Format::kBits);
    codes[r].vectors[0].x = load_global(words);
    if (Format::kBits == 8) codes[r].vectors[0].y = load_global(words + 1);
  }
  const ExpertScales own(packed, expert);
  PendingScales<kRows> scales;
  scales.template load<Format>(own, [&](int r) {
    return ExpertScales::of_row(packed, top + r) + ExpertScales::of_col(packed, col);
  });
  T* out = row_of<T>(job.out, int64_t{place} * packed.rows) + col;
  RunDecoder<T, Format, kRows>(own.dtype, scales).with_decode([&](auto decode) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      decode(r, codes[r], [&](int v, uint4 vector) {
        if (v == 0 && top + r < packed.rows)
          *reinterpret_cast<uint4*>(out + int64_t{top + r} * packed.cols) = vector;
      });
    }
  });
}

}  // namespace
}  // namespace cuda

void backend::unpack(const Cuda& device, const UnpackJob& job) {
  using namespace cuda;
  const int64_t blocks =
      ceil_div(ceil_div(job.packed.rows, kRows) * (job.packed.cols / kValues), kThreads);
  visit_float(job.out.dtype, [&](auto type) {
    if constexpr (sizeof(type) == 2) {
      visit_format(job.packed.format, [&](auto format) {
        launch<unpack_kernel<decltype(type), decltype(format)>>(
            device, blocks * job.part.num_experts, kThreads, job, static_cast<uint32_t>(blocks));
      });
    }
  });
}

}  // namespace tokenyard::detail
