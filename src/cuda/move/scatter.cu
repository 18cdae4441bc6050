// This reduces over token ids: a token's rows are those that name it, in row order.
#include "core/backend.h"
#include "cuda/move/crowded_sums.cuh"
#include "cuda/move/index_set.cuh"
#include "cuda/move/long_sums.cuh"
#include "cuda/move/reduce.cuh"
#include "cuda/sort/sort.h"

namespace tokenyard::detail {
namespace cuda {
namespace {

constexpr int kScanThreads = kScanTokens * kWarp;

/// This is one thread's share of all the ids. Loading and using them are apart, so that other work
/// can hide the wait.
class IdShare {
 public:
  __device__ explicit IdShare(const ConstMatrix& ids) : ids_(ids) {
    const bool is_dense =
        ids.stride == 1 && reinterpret_cast<uintptr_t>(ids.data) % kVectorBytes == 0;
    const int words = static_cast<int>(ids.rows) * (ids.dtype == DType::kInt64 ? 2 : 1);
    num_words_ = is_dense ? lesser(words, kVectors * kScanThreads * 4) : 0;
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int first = first_word(v);
      if (first >= num_words_) break;
      const uint32_t* word = static_cast<const uint32_t*>(ids.data) + first;
      if (first + 4 <= num_words_) {
        vectors_[v] = *reinterpret_cast<const uint4*>(word);
      } else {
        vectors_[v] = {word[0], first + 1 < num_words_ ? word[1] : ~0U,
                       first + 2 < num_words_ ? word[2] : ~0U, ~0U};
      }
    }
  }

  /// This puts each row that names one of the kScanTokens tokens from `first_token` on in its set,
  /// and counts it.
  template <class Id>
  __device__ void mark(uint32_t first_token, IndexSet* sets, int32_t* counts) const {
    constexpr int kWordsPerId = sizeof(Id) / 4;
    const auto mark_row = [&](int row, Id token) {
      const auto local = static_cast<std::make_unsigned_t<Id>>(token) - first_token;
      if (local >= kScanTokens) return;
      sets[local].insert(row);
      atomicAdd(&counts[local], 1);
    };
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      if (first_word(v) >= num_words_) break;
      Id tokens[kPerVector<Id>];
      memcpy(tokens, &vectors_[v], kVectorBytes);
#pragma unroll
      for (int i = 0; i < kPerVector<Id>; ++i) mark_row(first_word(v) / kWordsPerId + i, tokens[i]);
    }
    for (int row = num_words_ / kWordsPerId + static_cast<int>(threadIdx.x); row < ids_.rows;
         row += kScanThreads) {
      mark_row(row, *row_of<Id>(ids_, row));
    }
  }

 private:
  static constexpr int kVectors = 4;

  __device__ static int first_word(int v) {
    return (v * kScanThreads + static_cast<int>(threadIdx.x)) * 4;
  }

  const ConstMatrix& ids_;
  int num_words_;
  uint4 vectors_[kVectors];
};

/// This walks the rows [row, end), as SetWalker walks a set.
struct RunWalker {
  int32_t row;
  int32_t end;

  [[nodiscard]] __device__ bool done() const { return row >= end; }
  __device__ int32_t next() { return done() ? -1 : row++; }
};

template <class Walker>
struct RowTerms {
  Walker rows;
  int64_t weight_stride;

  [[nodiscard]] __device__ bool done() const { return rows.done(); }

  __device__ Term next() {
    const int32_t row = rows.next();
    return {row, row * weight_stride};
  }
};

__device__ bool are_equal(RunWalker run, SetWalker set) {
  while (!run.done()) {
    if (run.next() != set.next()) return false;
  }
  return set.done();
}

struct ScanGrid {
  uint32_t chunks;  // So many blocks share a token's columns.
  int share;        // Each block prefetches so many rows, which covers all of them.
  int run;          // So many rows a token are tried first. It may be 0.
};

/// This does a small scatter_combine in one launch. A block takes kScanTokens tokens, reads all ids
/// and marks its tokens' rows in sets. Then a warp sums each token.
///
/// While the ids are on their way, a warp loads the rows that its token would have if all tokens
/// had equally many, in token order. It uses them only if the ids bear that out.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kScanThreads, 2)
    scan_kernel(ReduceJob job, ConstMatrix ids, ScanGrid grid) {
  __shared__ IndexSet sets[kScanTokens];
  __shared__ int32_t counts[kScanTokens];
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const int warp = static_cast<int>(threadIdx.x / kWarp);
  const uint32_t group = blockIdx.x / grid.chunks;
  const uint32_t first_strip = blockIdx.x % grid.chunks;
  const uint32_t token = group * kScanTokens + warp;

  const Columns<T, true> hinted(first_strip, lane, kWarp, job.out.cols);
  const int64_t share_end = hinted.any() ? lesser(int64_t{group + 1} * grid.share, ids.rows) : 0;
  for (int64_t row = int64_t{group} * grid.share + warp; row < share_end; row += kScanTokens) {
    prefetch_to_l2(row_of<T>(job.rows, row) + hinted.index(0));
  }
  sets[warp].clear(static_cast<int>(ids.rows));
  if (lane == 0) counts[warp] = 0;
  __syncthreads();

  auto columns = Columns<T, kAligned>(first_strip, lane, kWarp, job.out.cols)
                     .fitted_to(row_of<T>(job.out, token));
  const bool active = token < job.out.rows && columns.any();
  const RunWalker guess{static_cast<int32_t>(token * grid.run),
                        static_cast<int32_t>((token + 1) * grid.run)};
  await_inputs();
  const IdShare share(ids);
  RowBatch<ScanShape, T, kAligned> guessed;
  RowTerms<RunWalker> guessed_terms{guess, job.weights.stride};
  if (active && grid.run > 0) guessed.load(job, columns, guessed_terms);
  if (ids.dtype == DType::kInt64) {
    share.mark<int64_t>(group * kScanTokens, sets, counts);
  } else {
    share.mark<int32_t>(group * kScanTokens, sets, counts);
  }
  __syncthreads();

  const RowTerms<SetWalker> terms{SetWalker(sets[warp]), job.weights.stride};
  if (active && grid.run > 0 && are_equal(guess, terms.rows)) {
    Wide<T> sum[1];
    guessed.add_to(sum);
    finish_sum(job, columns, static_cast<int32_t>(token), sum[0]);
  } else if (active && counts[warp] <= kWarp) {
#pragma unroll 1
    for (; columns.any(); columns = columns.later(static_cast<int>(grid.chunks))) {
      sum_rows<ScanShape>(job, columns, static_cast<int32_t>(token), terms);
    }
  }
  const bool is_token = lane < kScanTokens && group * kScanTokens + lane < job.out.rows;
  const uint32_t crowded = ballot(is_token && counts[lane] > kWarp);
  if (crowded != 0) sum_crowded<T, kAligned>(job, sets, crowded, grid.chunks);
}

bool fits_one_launch(int64_t num_rows, int64_t num_tokens) {
  return num_rows <= kSetSize && num_rows * ceil_div(num_tokens, kScanTokens) <= kScanMaxReads;
}

/// So many blocks share a token's columns.
int64_t chunks_of(const Matrix& out) {
  return lesser(ceil_div(vectors_to_write(out), kWarp),
                ceil_div(device_info().blocks_to_fill(), ceil_div(out.rows, kScanTokens)));
}

/// All rows may name the tokens of one group, whose few blocks then have to read them all.
bool is_safe_from_crowds(const ReduceJob& job) {
  const int64_t bytes = job.rows.rows * job.rows.cols * size_of(job.rows.dtype);
  return job.rows.rows <= kScanAlwaysRows || bytes <= kScanMaxBlockBytes * chunks_of(job.out);
}

void launch_scan(const Cuda& device, const ReduceJob& job, const ConstMatrix& ids) {
  const int64_t groups = ceil_div(job.out.rows, kScanTokens);
  const int64_t strips = ceil_div(vectors_to_write(job.out), kWarp);
  const int64_t chunks = chunks_of(job.out);
  const int64_t share =
      lesser<int64_t>(ceil_div(ids.rows, groups), kScanTokens * kScanPrefetchRows);
  // A guess is worth making only if it takes one round of loads.
  const int64_t run = ids.rows / job.out.rows;
  const bool guesses = ids.rows % job.out.rows == 0 && run <= ScanShape::kRows && chunks == strips;
  const ScanGrid grid{static_cast<uint32_t>(chunks), static_cast<int>(share),
                      guesses ? static_cast<int>(run) : 0};
  visit_float(job.out.dtype, [&](auto type) {
    visit_alignment({job.rows, job.out}, [&](auto aligned) {
      launch<scan_kernel<decltype(type), decltype(aligned)::value>>(device, groups * chunks,
                                                                    kScanThreads, job, ids, grid);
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
  int32_t long_rows;

  __device__ void prefetch(const ReduceJob&, int32_t token) const {
    prefetch_to_l2(sorted.starts + token);
  }

  /// The sort has not finished by then.
  template <class Shape, class T, class Columns>
  __device__ void prefetch_rows(const ReduceJob&, int32_t, const Columns&) const {}

  [[nodiscard]] __device__ SortedTerms terms(const ReduceJob& job, int32_t token) const {
    return {sorted.entries, job.weights.stride, static_cast<uint32_t>(sorted.starts[token]),
            static_cast<uint32_t>(sorted.starts[token + 1])};
  }

  [[nodiscard]] __device__ bool leaves_out(const SortedTerms& terms) const {
    return terms.end - terms.position >= static_cast<uint32_t>(long_rows);
  }
};

}  // namespace
}  // namespace cuda

size_t backend::scatter_bytes(const Cuda&, int32_t num_rows, int32_t num_tokens) {
  if (num_rows <= cuda::kScanAlwaysRows && cuda::fits_one_launch(num_rows, num_tokens)) return 0;
  return layout_bytes<cuda::RadixSort>(num_rows, num_tokens);
}

void backend::scatter(const Cuda& device, const ReduceJob& job, const IdSequence& tokens,
                      Arena arena) {
  if (cuda::fits_one_launch(tokens.size(), tokens.limit) && cuda::is_safe_from_crowds(job)) {
    return cuda::launch_scan(device, job, tokens.ids);
  }
  const cuda::Sorted sorted =
      cuda::RadixSort(arena, tokens.size(), tokens.limit).run(device, tokens);
  const int32_t long_rows = cuda::long_sum_rows(tokens.size());
  cuda::launch_reduce<cuda::ReduceSorted>(device, job, cuda::SortedLists{sorted, long_rows});
  cuda::launch_long_sums(device, job, sorted, long_rows);
}

}  // namespace tokenyard::detail
