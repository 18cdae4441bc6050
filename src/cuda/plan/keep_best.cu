// This drops slots by priority. The lowest key that is kept is found a byte at a time, from integer
// counts, and then the slots that stay get their rows in order.
//
// One block does all of that for an expert. A busy expert's queue is cut into pieces instead, with
// a block for each piece and a launch for each step.
#include "core/backend.h"
#include "cuda/common/block_scan.cuh"
#include "cuda/common/scalars.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail {
namespace cuda {
namespace {

/// With one key each, a block's threads scan all digits at once.
constexpr int kKeepThreads = 512;
using Scan = BlockScan<kKeepThreads>;
constexpr int kDigits = 256;
constexpr int kKeyBytes = 8;
/// A piece takes about as long as a launch. Each adds up those before it, which limits their
/// number.
constexpr int32_t kLeastPiece = 2048;
constexpr int32_t kMostPieces = 2048;
/// Up to this many slots in all, one block is done before the other launches would be.
constexpr int32_t kFewSlots = 8192;

/// Slots with keys above `lowest` stay, and the first `ties` with that very key.
struct Cut {
  uint64_t lowest;
  int32_t ties;
};

/// This counts some slots' standing against a cut.
struct Tally {
  int32_t higher;
  int32_t tied;
};

/// Piece p belongs to the expert whose queue holds position p * size, if that is at least two
/// pieces long. An expert's last piece takes the remainder.
struct Pieces {
  int32_t size;
  int32_t count;
  int32_t* owners;  // Each piece belongs to this expert, or has -1.
  Tally* tallies;
  int32_t* digit_counts;  // These are [count / 2, kKeyBytes, kDigits].

  Pieces(Arena& arena, int32_t num_slots)
      : size(static_cast<int32_t>(greater<int64_t>(kLeastPiece, ceil_div(num_slots, kMostPieces)))),
        count(num_slots > kFewSlots ? static_cast<int32_t>(ceil_div(num_slots, size)) : 0) {
    const int64_t room =
        count > 0 ? lesser<int64_t>(ceil_div(num_slots, kLeastPiece), kMostPieces) : 0;
    owners = arena.take<int32_t>(room);
    tallies = arena.take<Tally>(room);
    digit_counts = arena.take<int32_t>(ceil_div(room, 2) * kKeyBytes * kDigits);
  }

  [[nodiscard]] __device__ int32_t first_from(int32_t position) const {
    return static_cast<int32_t>(ceil_div(position, size));
  }

  [[nodiscard]] __device__ int32_t* counts_of(int32_t first_piece, int shift) const {
    return digit_counts + (first_piece / 2 * kKeyBytes + shift / 8) * kDigits;
  }
};

/// A Run is part or all of one expert's queue. The whole block must make each call.
class Run {
 public:
  __device__ Run(const KeepJob& job, int32_t expert)
      : job_(job),
        expert_(expert),
        slots_(job.queue + job.starts[expert]),
        asked_(job.starts[expert + 1] - job.starts[expert]),
        end_(asked_) {}

  __device__ void narrow_to(int32_t begin, int32_t end) {
    begin_ = begin;
    end_ = end;
  }

  [[nodiscard]] __device__ int32_t asked() const { return asked_; }
  [[nodiscard]] __device__ int32_t offset() const { return expert_ * job_.plan.segment_size(0); }
  [[nodiscard]] __device__ bool needs_search() const {
    return job_.plan.capacity > 0 && asked_ > job_.plan.capacity;
  }

  /// This finds the cut, given count(cut, shift): how many slots agree with the cut so far and have
  /// this thread's digit. It looks at the bytes from the top down to `last_shift`.
  template <class Count>
  __device__ Cut find_cut(int last_shift, Count count) const {
    __shared__ Cut found;
    if (job_.plan.capacity == 0) return {~uint64_t{0}, 0};
    Cut cut{0, job_.plan.capacity};
    for (int shift = 56; needs_search() && shift >= last_shift; shift -= 8) {
      const int32_t own = count(cut, shift);
      const auto above = static_cast<int32_t>(scan(own).before);
      if (above < cut.ties && cut.ties <= above + own)
        found = {cut.lowest | static_cast<uint64_t>(digit()) << shift, cut.ties - above};
      __syncthreads();
      cut = found;
    }
    return cut;
  }

  /// The highest digit is thread 0's. Negative in the threads that have none.
  __device__ static int digit() { return kDigits - 1 - static_cast<int>(threadIdx.x); }

  [[nodiscard]] __device__ int32_t count_digit(Cut cut, int shift) const {
    __shared__ int32_t counts[kDigits];
    if (digit() >= 0) counts[digit()] = 0;
    __syncthreads();
    for (int64_t i = int64_t{begin_} + threadIdx.x; i < end_; i += kKeepThreads) {
      const uint64_t prefix = (key(slots_[i]) ^ cut.lowest) >> shift;
      if (prefix < kDigits) atomicAdd(&counts[prefix], 1);
    }
    __syncthreads();
    return digit() >= 0 ? counts[digit()] : 0;
  }

  [[nodiscard]] __device__ Tally tally(Cut cut) const {
    Tally own{0, 0};
    for (int64_t i = int64_t{begin_} + threadIdx.x; i < end_; i += kKeepThreads) {
      const uint64_t value = key(slots_[i]);
      own.higher += value > cut.lowest ? 1 : 0;
      own.tied += value == cut.lowest ? 1 : 0;
    }
    return total(own);
  }

  __device__ static Tally total(Tally own) {
    return {static_cast<int32_t>(scan(own.higher).total),
            static_cast<int32_t>(scan(own.tied).total)};
  }

  /// `earlier` is the tally of the queue before this run.
  __device__ void assign_row(Cut cut, Tally earlier) const {
    for (int64_t first = begin_; first < end_; first += kKeepThreads) {
      const int32_t slot = first + threadIdx.x < end_ ? slots_[first + threadIdx.x] : -1;
      const uint64_t value = slot >= 0 ? key(slot) : 0;
      // One scan counts both: higher keys in the upper half, and ties in the lower.
      const uint32_t flags = slot < 0 || value < cut.lowest ? 0 : value > cut.lowest ? 1U << 16 : 1;
      const Scan::Sums sums = scan(flags);
      const int32_t ties = earlier.tied + static_cast<int32_t>(sums.before & 0xffff);
      const bool stays = flags > 1 || (flags == 1 && ties < cut.ties);
      const int32_t rank =
          earlier.higher + static_cast<int32_t>(sums.before >> 16) + lesser(ties, cut.ties);
      if (slot >= 0) job_.plan.assign_row(slot, offset(), stays ? rank : job_.plan.capacity);
      earlier.higher += static_cast<int32_t>(sums.total >> 16);
      earlier.tied += static_cast<int32_t>(sums.total & 0xffff);
    }
  }

 private:
  __device__ static Scan::Sums scan(uint32_t value) {
    __shared__ Scan::Storage storage;
    const Scan::Sums sums = Scan::run(storage, value, 0);
    __syncthreads();
    return sums;
  }

  [[nodiscard]] __device__ uint64_t key(int32_t slot) const {
    const auto k = static_cast<int32_t>(job_.priorities.cols);
    return job_.key(float_at(job_.priorities, slot / k, slot % k));
  }

  const KeepJob& job_;
  int32_t expert_;
  const int32_t* slots_;
  int32_t asked_;
  int32_t begin_ = 0;
  int32_t end_;
};

/// A block takes an expert. If that is busy, it only prepares the pieces.
__global__ void __launch_bounds__(kKeepThreads) keep_kernel(KeepJob job, Pieces pieces) {
  const PlanJob& plan = job.plan;
  const auto expert = static_cast<int32_t>(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x);
  await_inputs();
  const Run run(job, expert);
  if (thread == 0) plan.record_expert(expert, run.offset(), run.asked());
  for (int64_t row = int64_t{plan.kept(run.asked())} + thread; row < plan.segment_size(0);
       row += kKeepThreads)
    plan.sources[run.offset() + row] = -1;

  if (pieces.count > 0) {
    const bool is_busy = run.asked() >= 2 * pieces.size;
    const int32_t first = pieces.first_from(job.starts[expert]);
    const int32_t end = pieces.first_from(job.starts[expert + 1]);
    const int32_t last = expert + 1 == plan.experts.limit ? pieces.count : end;
    for (int32_t piece = first + thread; piece < last; piece += kKeepThreads)
      pieces.owners[piece] = is_busy && piece < end ? expert : -1;
    if (is_busy) {
      for (int i = thread; i < kKeyBytes * kDigits; i += kKeepThreads)
        pieces.counts_of(first, 0)[i] = 0;
      return;
    }
  }
  const auto count = [&](Cut cut, int shift) { return run.count_digit(cut, shift); };
  run.assign_row(run.find_cut(job.lowest_bit(), count), {0, 0});
}

enum class Step : uint8_t { kCount, kTally, kAssign };

/// A block takes a piece through one step. `shift` is that of the last byte already counted.
__global__ void __launch_bounds__(kKeepThreads)
    piece_kernel(KeepJob job, Pieces pieces, Step step, int shift) {
  const auto piece = static_cast<int32_t>(blockIdx.x);
  await_inputs();
  const int32_t expert = pieces.owners[piece];
  if (expert < 0) return;
  Run run(job, expert);
  const int32_t first = pieces.first_from(job.starts[expert]);
  const bool is_last = piece + 1 == pieces.first_from(job.starts[expert + 1]);
  const int32_t begin = lesser((piece - first) * pieces.size, run.asked());
  run.narrow_to(begin, is_last ? run.asked() : lesser(begin + pieces.size, run.asked()));
  const Cut cut = run.find_cut(shift, [&](Cut, int at) {
    return Run::digit() >= 0 ? pieces.counts_of(first, at)[Run::digit()] : 0;
  });
  switch (step) {
    case Step::kCount: {
      const int32_t count = run.needs_search() ? run.count_digit(cut, shift - 8) : 0;
      if (count > 0) atomicAdd(pieces.counts_of(first, shift - 8) + Run::digit(), count);
      return;
    }
    case Step::kTally: {
      const Tally tally = run.tally(cut);
      if (threadIdx.x == 0) pieces.tallies[piece] = tally;
      return;
    }
    case Step::kAssign: {
      Tally earlier{0, 0};
      for (int32_t p = first + static_cast<int32_t>(threadIdx.x); p < piece; p += kKeepThreads) {
        earlier.higher += pieces.tallies[p].higher;
        earlier.tied += pieces.tallies[p].tied;
      }
      return run.assign_row(cut, Run::total(earlier));
    }
  }
}

}  // namespace
}  // namespace cuda

size_t backend::keep_bytes(const Cuda&, int32_t num_slots) {
  return layout_bytes<cuda::Pieces>(num_slots);
}

void backend::keep_best(const Cuda& device, const KeepJob& job, Arena arena) {
  using namespace cuda;
  const Pieces pieces(arena, job.plan.experts.size());
  launch<keep_kernel>(device, job.plan.experts.limit, kKeepThreads, job, pieces);
  const auto run = [&](Step step, int shift) {
    launch<piece_kernel>(device, pieces.count, kKeepThreads, job, pieces, step, shift);
  };
  for (int shift = 64; shift > job.lowest_bit(); shift -= 8) run(Step::kCount, shift);
  run(Step::kTally, job.lowest_bit());
  run(Step::kAssign, job.lowest_bit());
}

}  // namespace tokenyard::detail
