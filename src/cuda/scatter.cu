// reduce over token ids: a token's rows are those that name it, in row order.
#include "core/backend.h"
#include "cuda/index_set.cuh"
#include "cuda/reduce.cuh"
#include "cuda/sort.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kScanThreads = kScanTokens * kWarp;

/// Puts each row that names one of the kScanTokens tokens from `first_token` on in that token's
/// set.
template <class Id>
__device__ void mark_rows(const ConstMatrix& ids, uint32_t first_token, IndexSet* sets) {
  constexpr int kIds = kPerVector<Id>;
  constexpr int kBatch = 4;
  const auto mark = [&](int row, Id token) {
    const auto local = static_cast<std::make_unsigned_t<Id>>(token) - first_token;
    if (local < kScanTokens) sets[local].insert(row);
  };
  const auto num_rows = static_cast<int>(ids.rows);
  const bool is_dense =
      ids.stride == 1 && reinterpret_cast<uintptr_t>(ids.data) % kVectorBytes == 0;
  const int num_vectors = is_dense ? lesser(num_rows / kIds, kBatch * kScanThreads) : 0;
  const auto vector = [](int b) { return b * kScanThreads + static_cast<int>(threadIdx.x); };

  uint4 vectors[kBatch];
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    if (vector(b) < num_vectors) vectors[b] = static_cast<const uint4*>(ids.data)[vector(b)];
  }
  for (int row = num_vectors * kIds + vector(0); row < num_rows; row += kScanThreads) {
    mark(row, *row_of<Id>(ids, row));
  }
#pragma unroll
  for (int b = 0; b < kBatch; ++b) {
    if (vector(b) >= num_vectors) break;
    Id tokens[kIds];
    memcpy(tokens, &vectors[b], kVectorBytes);
#pragma unroll
    for (int i = 0; i < kIds; ++i) mark(vector(b) * kIds + i, tokens[i]);
  }
}

struct SetTerms {
  SetWalker rows;
  int64_t weight_stride;

  [[nodiscard]] __device__ bool done() const { return rows.done(); }

  __device__ Term next() {
    const int32_t row = rows.next();
    return {row, row * weight_stride};
  }
};

/// A small scatter_combine in one launch. A block takes kScanTokens tokens, reads all ids and marks
/// its tokens' rows in sets. Then a warp sums each token. `chunks` blocks share a token's columns.
/// Beforehand the blocks prefetch `share` rows each, which between them covers every row.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kScanThreads, 2)
    scan_kernel(ReduceJob job, ConstMatrix ids, uint32_t chunks, int share) {
  __shared__ IndexSet sets[kScanTokens];
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const uint32_t group = blockIdx.x / chunks;
  const uint32_t first_strip = blockIdx.x % chunks;
  const uint32_t token = group * kScanTokens + warp;

  const Columns<T, true> hinted(first_strip, lane, kWarp, job.out.cols);
  const int64_t share_end = hinted.any() ? lesser(int64_t{group + 1} * share, ids.rows) : 0;
  for (int64_t row = int64_t{group} * share + warp; row < share_end; row += kScanTokens) {
    prefetch_to_l2(row_of<T>(job.rows, row) + hinted.index(0));
  }
  sets[warp].clear(static_cast<int>(ids.rows));
  __syncthreads();

  await_inputs();
  if (ids.dtype == DType::kInt64) {
    mark_rows<int64_t>(ids, group * kScanTokens, sets);
  } else {
    mark_rows<int32_t>(ids, group * kScanTokens, sets);
  }
  __syncthreads();

  const SetTerms terms{SetWalker(sets[warp]), job.weights.stride};
  if (token >= job.out.rows) return;
  Columns<T, kAligned> columns(first_strip, lane, kWarp, job.out.cols);
#pragma unroll 1
  for (; columns.any(); columns = columns.later(static_cast<int>(chunks))) {
    sum_rows<ScanShape>(job, columns, static_cast<int32_t>(token), terms);
  }
}

bool fits_one_launch(int64_t num_rows, int64_t num_tokens) {
  return num_rows <= kSetSize && num_rows * ceil_div(num_tokens, kScanTokens) <= kScanMaxReads;
}

void launch_scan(const Cuda& device, const ReduceJob& job, const ConstMatrix& ids) {
  const int64_t groups = ceil_div(job.out.rows, kScanTokens);
  const int64_t strips = ceil_div(vectors_per_row(job.out), kWarp);
  const int64_t chunks = lesser(strips, ceil_div(kBlocksToFillGpu, groups));
  const int64_t share =
      lesser<int64_t>(ceil_div(ids.rows, groups), kScanTokens * kScanPrefetchRows);
  visit_float(job.out.dtype, [&](auto type) {
    visit_alignment({job.rows, job.out}, [&](auto aligned) {
      launch<scan_kernel<decltype(type), decltype(aligned)::value>>(
          device, groups * chunks, kScanThreads, job, ids, static_cast<uint32_t>(chunks),
          static_cast<int>(share));
    });
  });
}

struct SortedTerms {
  const Sorted::Entry* entries;
  int64_t weight_stride;
  uint32_t position;
  uint32_t end;

  [[nodiscard]] __device__ bool done() const { return position >= end; }

  __device__ Term next() {
    const int32_t row = done() ? -1 : entries[position].slot;
    ++position;
    return {row, row * weight_stride};
  }
};

/// A large scatter_combine sorts the rows by token first.
struct SortedLists {
  Sorted sorted;

  __device__ void prefetch(const ReduceJob&, int32_t token) const {
    prefetch_to_l2(sorted.starts + token);
  }

  [[nodiscard]] __device__ SortedTerms terms(const ReduceJob& job, int32_t token) const {
    return {sorted.entries, job.weights.stride, static_cast<uint32_t>(sorted.starts[token]),
            static_cast<uint32_t>(sorted.starts[token + 1])};
  }
};

}  // namespace
}  // namespace cuda

size_t backend::scatter_bytes(const Cuda&, int32_t num_rows, int32_t num_tokens) {
  if (cuda::fits_one_launch(num_rows, num_tokens)) return 0;
  return layout_bytes<cuda::RadixSort>(num_rows, num_tokens);
}

void backend::scatter(const Cuda& device, const ReduceJob& job, const IdSequence& tokens,
                      Arena arena) {
  if (cuda::fits_one_launch(tokens.size(), tokens.limit)) {
    return cuda::launch_scan(device, job, tokens.ids);
  }
  const cuda::Sorted sorted =
      cuda::RadixSort(arena, tokens.size(), tokens.limit).run(device, tokens);
  cuda::launch_reduce<cuda::ReduceSorted>(device, job, cuda::SortedLists{sorted});
}

}  // namespace tokenyard::detail
