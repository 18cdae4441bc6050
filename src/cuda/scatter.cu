// reduce over token ids: a token's rows are those that name it, in row order.
#include "core/backend.h"
#include "cuda/reduce.cuh"
#include "cuda/sort.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kScanThreads = kScanTokens * kWarp;
constexpr int kWordBits = 32;
constexpr int kScanWords = kScanMaxRows / kWordBits;
constexpr int kSummaryWords = kScanWords / kWordBits;

/// The rows that name one token, a bit each. A summary bit says that a word has any.
struct RowSet {
  uint32_t summary[kSummaryWords];
  uint32_t words[kScanWords];
};

/// Walks a RowSet in ascending order. The whole warp must do so together.
class SetTerms {
 public:
  __device__ SetTerms(const RowSet& set, int64_t weight_stride)
      : set_(set), stride_(weight_stride) {
    const uint32_t lane = threadIdx.x % kWarp;
    groups_ = ballot(lane < kSummaryWords && set.summary[lane % kSummaryWords] != 0);
  }

  [[nodiscard]] __device__ bool done() const { return (groups_ | words_ | bits_) == 0; }

  __device__ Term next() {
    if (done()) return {-1, 0};
    if (bits_ == 0) {
      if (words_ == 0) {
        group_ = take_lowest(groups_);
        words_ = set_.summary[group_];
      }
      word_ = group_ * kWordBits + take_lowest(words_);
      bits_ = set_.words[word_];
    }
    const int32_t row = word_ * kWordBits + take_lowest(bits_);
    return {row, row * stride_};
  }

 private:
  __device__ static int take_lowest(uint32_t& bits) {
    const int lowest = __ffs(static_cast<int>(bits)) - 1;
    bits &= bits - 1;
    return lowest;
  }

  const RowSet& set_;
  int64_t stride_;
  uint32_t groups_;
  uint32_t words_ = 0;
  uint32_t bits_ = 0;
  int group_ = 0;
  int word_ = 0;
};

/// Marks, in `sets`, the rows that name each of the kScanTokens tokens from `first_token` on.
__device__ void mark_rows(const ConstMatrix& ids, int64_t first_token, RowSet* sets) {
  constexpr int kBatch = 8;
  for (int first = static_cast<int>(threadIdx.x); first < ids.rows;
       first += kBatch * kScanThreads) {
    const auto row = [&](int b) { return first + b * kScanThreads; };
    int64_t tokens[kBatch];
    load_integers(
        ids, tokens, [&](int b) { return row(b) < ids.rows; },
        [&](int b) { return row(b) * ids.stride; });
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const uint64_t local = static_cast<uint64_t>(tokens[b]) - static_cast<uint64_t>(first_token);
      if (local >= kScanTokens) continue;
      const int word = row(b) / kWordBits;
      atomicOr(&sets[local].words[word], 1U << (row(b) % kWordBits));
      atomicOr(&sets[local].summary[word / kWordBits], 1U << (word % kWordBits));
    }
  }
}

/// A small scatter_combine in one launch. A block takes kScanTokens tokens, reads all ids and marks
/// its tokens' rows in bit sets, which forget the order of arrival. Then a warp sums each token.
/// Meanwhile the blocks prefetch `share` rows each, which between them covers every row.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kScanThreads)
    scan_kernel(ReduceJob job, ConstMatrix ids, uint32_t chunks, int share) {
  __shared__ RowSet sets[kScanTokens];
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const int64_t group = blockIdx.x / chunks;
  const uint32_t first_strip = blockIdx.x % chunks;

  const Columns<T, true> hinted(first_strip, lane, kWarp, job.out.cols);
  const int64_t share_end = hinted.any() ? lesser((group + 1) * share, ids.rows) : 0;
  for (int64_t row = group * share + warp; row < share_end; row += kScanTokens) {
    prefetch_to_l2(row_of<T>(job.rows, row) + hinted.index(0));
  }
  for (int word = lane; word * kWordBits < ids.rows; word += kWarp) sets[warp].words[word] = 0;
  if (lane < kSummaryWords) sets[warp].summary[lane] = 0;
  __syncthreads();

  await_inputs();
  mark_rows(ids, group * kScanTokens, sets);
  __syncthreads();

  const int64_t token = group * kScanTokens + warp;
  const SetTerms terms(sets[warp], job.weights.stride);
  for (int64_t strip = first_strip; token < job.out.rows; strip += chunks) {
    const Columns<T, kAligned> columns(strip, lane, kWarp, job.out.cols);
    if (!columns.any()) break;
    sum_rows<kReduceBatch>(job, columns, static_cast<int32_t>(token), terms);
  }
}

bool fits_one_launch(int64_t num_rows, int64_t num_tokens) {
  return num_rows <= kScanMaxRows && num_rows * ceil_div(num_tokens, kScanTokens) <= kScanMaxReads;
}

void launch_scan(const Cuda& device, const ReduceJob& job, const ConstMatrix& ids) {
  const int64_t groups = ceil_div(job.out.rows, kScanTokens);
  const int64_t chunks =
      lesser(ceil_div(vectors_per_row(job.out), kWarp), ceil_div(kBlocksToFillGpu, groups));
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
  const int32_t* slots;
  int64_t weight_stride;
  uint32_t position;
  uint32_t end;

  [[nodiscard]] __device__ bool done() const { return position >= end; }

  __device__ Term next() {
    const int32_t row = done() ? -1 : slots[position];
    ++position;
    return {row, row * weight_stride};
  }
};

/// A large scatter_combine sorts the rows by token first.
struct SortedLists {
  static constexpr int kBlocksPerSm = kReduceBlocksPerSm - 1;  // its terms take more registers

  Sorted sorted;

  __device__ void prefetch(const ReduceJob&, int32_t) const {}

  [[nodiscard]] __device__ SortedTerms terms(const ReduceJob& job, int32_t token) const {
    return {sorted.slots, job.weights.stride, static_cast<uint32_t>(sorted.starts[token]),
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
  cuda::launch_reduce<cuda::kReduceBatch>(device, job, cuda::SortedLists{sorted});
}

}  // namespace tokenyard::detail
