// These kernels round the rows of an FP8 product. A block takes one tile of rows and one block of
// columns, which eight neighbouring threads share.
//
// If the job has a weight, its rows' scales are first multiplied into their columns.
#include "cuda/formats/e4m3_rows.cuh"
#include "cuda/formats/scales.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesOfRow = kRoundedBlock / kCodes;
constexpr int kRowsAtOnce = kThreads / kLanesOfRow;
constexpr int kRounds = kTileRows / kRowsAtOnce;

/// This is a thread's share of the result. With kByExpert, the tiles are the schedule's.
template <bool kByExpert>
class Share {
 public:
  __device__ explicit Share(const GemmJob& job) : job_(job) {
    const auto blocks = static_cast<uint32_t>(job.rounded_out.scales.cols);
    const auto tile = static_cast<int32_t>(blockIdx.x / blocks);
    col = static_cast<int32_t>(blockIdx.x % blocks * kRoundedBlock +
                               threadIdx.x % kLanesOfRow * kCodes);
    await_inputs();
    if (kByExpert && tile >= *job.schedule.num_tiles) return;
    const Segment segment =
        kByExpert ? job.schedule.tiles[tile]
                  : Segment{0, 0, static_cast<int32_t>(job.rounded_out.codes.rows), 0};
    first_row_ = segment.begin + (tile - segment.first_tile) * kTileRows +
                 static_cast<int32_t>(threadIdx.x / kLanesOfRow);
    end_ = segment.end;
    if (!folds()) return;
    const Packed& packed = job.linear.packed;
    PendingScales<kCodes> pending;
    pending.load<Fp8>(ExpertScales(packed, segment.expert),
                      [&](int i) { return ExpertScales::of_row(packed, col + i); });
    pending.convert<Fp8>(packed.scales.dtype, folded_);
  }

  [[nodiscard]] __device__ bool is_spare() const { return end_ == 0; }
  [[nodiscard]] __device__ int32_t row(int round) const { return first_row_ + round * kRowsAtOnce; }
  [[nodiscard]] __device__ bool is_inside(int round) const {
    return row(round) < end_ && col < job_.rounded_out.codes.cols;
  }
  [[nodiscard]] __device__ static bool leads() { return threadIdx.x % kLanesOfRow == 0; }

  /// The whole warp must call this, with zeros where it is not inside.
  __device__ __forceinline__ void store(int round, float (&values)[kCodes]) const {
#pragma unroll
    for (int i = 0; i < kCodes && folds(); ++i) values[i] *= folded_[i].factor;
    const float scale = rounding_scale(float_from_bits(largest_of_block(values, kRoundedBlock)));
    if (!is_inside(round)) return;
    const auto& [codes, scales] = job_.rounded_out;
    *reinterpret_cast<uint4*>(row_of<uint8_t>(codes, row(round)) + col) =
        encode(values, quick_inverse(scale));
    if (leads()) row_of<float>(scales, row(round))[col / kRoundedBlock] = scale;
  }

  int32_t col;

 private:
  [[nodiscard]] __device__ bool folds() const { return kByExpert && job_.linear.packed.is_present; }

  const GemmJob& job_;
  int32_t first_row_ = 0;
  int32_t end_ = 0;
  Scale folded_[kCodes];
};

template <class T, bool kAligned, bool kByExpert>
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ GemmJob job) {
  const Share<kByExpert> own(job);
  if (own.is_spare()) return;
  int32_t sources[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) sources[i] = own.is_inside(i) ? job.source(own.row(i)) : -1;
  float values[kRounds][kCodes];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    load_columns<T, kAligned>(row_of<T>(job.rows, greater(sources[i], 0)), own.col,
                              sources[i] < 0 ? 0 : job.rows.cols, values[i]);
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) own.store(i, values[i]);
}

/// These are adjacent 16-bit values, in whole vectors.
template <class T, int kCount>
struct Columns {
  uint4 vectors[kCount / 8] = {};

  __device__ __forceinline__ void load(const ConstMatrix& matrix, int32_t row, int32_t col) {
#pragma unroll
    for (int v = 0; v < kCount / 8; ++v)
      vectors[v] = reinterpret_cast<const uint4*>(row_of<T>(matrix, row) + col)[v];
  }

  __device__ float operator[](int i) const {
    return half_of<T>(word_of(vectors[i / 8], i / 2 % 4), i % 2);
  }

  __device__ __forceinline__ static void store(const Matrix& matrix, int32_t row, int32_t col,
                                               const float (&values)[kCount]) {
    const auto pair = [&](int i) { return narrow_pair<T>(values[i], values[i + 1]); };
#pragma unroll
    for (int i = 0; i < kCount && matrix.data != nullptr; i += 8)
      *reinterpret_cast<uint4*>(row_of<T>(matrix, row) + col + i) = {pair(i), pair(i + 2),
                                                                     pair(i + 4), pair(i + 6)};
  }
};

/// This is Epilogue::kActivateBackward as a pass of its own, whose `rows` are the accumulators. It
/// rounds the pre-activation's gradient. In halves, the threads of a gate and of its up both work
/// out the two.
template <class T, bool kInterleaved>
__global__ void __launch_bounds__(kThreads)
    differentiate_kernel(const __grid_constant__ GemmJob job) {
  constexpr int kColumns = kInterleaved ? kCodes / 2 : kCodes;
  const Share<true> own(job);
  if (own.is_spare()) return;
  const auto width = static_cast<int32_t>(job.rows.cols);
  const bool has_ups = !kInterleaved && own.col >= width;
  const int32_t col = kInterleaved ? own.col / 2 : own.col - (has_ups ? width : 0);
  const FormulasFor<T> formulas(job.activation);
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int32_t row = own.row(round);
    Columns<T, kColumns> grads;
    Columns<T, kCodes> gates;
    Columns<T, kCodes> ups;
    float weight = 0;
    int32_t token = -1;
    if (own.is_inside(round)) {
      token = job.schedule.tokens[row], weight = job.weight<float>(row);
      grads.load(job.rows, row, col);
      gates.load(job.pre, row, kInterleaved ? own.col : col);
      if (!kInterleaved && job.is_gated()) ups.load(job.pre, row, col + width);
    }
    if (token < 0) grads = {}, gates = ups = {};
    float values[kCodes];
    float weighted[kColumns];
    float dot = 0;
    formulas.visit_kind([&](auto kind) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const auto made =
            formulas.backward(kind, gates[kInterleaved ? 2 * i : i],
                              kInterleaved ? gates[2 * i + 1] : ups[i], grads[i], weight);
        values[kInterleaved ? 2 * i : i] = has_ups ? made.up : made.gate;
        if (kInterleaved) values[2 * i + 1] = made.up;
        weighted[i] = made.weighted, dot += made.weight;
      }
    });
    if (has_ups) dot = 0;
#pragma unroll
    for (int mask = 1; mask < kLanesOfRow; mask *= 2) dot += shuffle_xor(dot, mask);
    if (own.is_inside(round)) {
      Columns<T, kCodes>::store(job.grad_pre, row, own.col, values);
      if (!has_ups) Columns<T, kColumns>::store(job.out, row, col, weighted);
      if (own.leads()) row_of<float>(job.dots, row)[own.col / kRoundedBlock] = dot;
    }
    own.store(round, values);
  }
}

template <class T>
void launch_rounding(const Cuda& device, const GemmJob& job) {
  const Matrix& scales = job.rounded_out.scales;
  const int64_t blocks = job.schedule.most_tiles * scales.cols;
  if (job.epilogue == Epilogue::kActivateBackward) {
    return job.activation.layout == Activation::Layout::kInterleaved
               ? launch<differentiate_kernel<T, true>>(device, blocks, kThreads, job)
               : launch<differentiate_kernel<T, false>>(device, blocks, kThreads, job);
  }
  visit_alignment({job.rows}, [&]<class Aligned>(Aligned) {
    job.linear.packed.is_present
        ? launch<round_kernel<T, Aligned::value, true>>(device, blocks, kThreads, job)
        : launch<round_kernel<T, Aligned::value, false>>(
              device, ceil_div(scales.rows, kTileRows) * scales.cols, kThreads, job);
  });
}

}  // namespace

void round_rows(const Cuda& device, const GemmJob& job) {
  visit_float(job.dtype(), [&]<class T>(T) {
    if constexpr (sizeof(T) == 2) {
      launch_rounding<T>(device, job);
    } else {
      lacks_form(Kernel::kRound);
    }
  });
}

}  // namespace tokenyard::detail::cuda
