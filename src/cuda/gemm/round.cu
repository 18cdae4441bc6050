// These kernels round the rows of an FP8 product. A block takes one tile of rows and one block of
// columns, which eight neighbouring threads share.
//
// If the job has a weight, its rows' scales are first multiplied into their columns.
#include "cuda/common/words.cuh"
#include "cuda/formats/dequantize.cuh"
#include "cuda/formats/e4m3_rows.cuh"
#include "cuda/gemm/kernels.h"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesOfRow = kRoundedBlock / kCodes;
constexpr int kRowsAtOnce = kThreads / kLanesOfRow;
constexpr int kRounds = kTileRows / kRowsAtOnce;

/// This is a thread's share of the result. With kByExpert, the tiles are the schedule's. With two
/// sides, the thread has the same columns of both halves of the result.
template <bool kByExpert, int kSides = 1>
class Share {
 public:
  __device__ explicit Share(const GemmJob& job) : job_(job) {
    const auto blocks = static_cast<uint32_t>(job.rounded_out.scales.cols) / kSides;
    const auto tile = static_cast<int32_t>(blockIdx.x / blocks);
    const auto first_col = static_cast<int32_t>(blockIdx.x % blocks * kRoundedBlock);
    col_ = first_col + lane() % kLanesOfRow * kCodes;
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
    const auto own = static_cast<int32_t>(threadIdx.x);
    const int32_t row = first_col + own % kRoundedBlock + own / kRoundedBlock * across();
    const int64_t index = ExpertScales::of_row(packed, row);
    folded()[own] = packed.scale_at<Fp8>(segment.expert, index, Widen{}).factor;
    __syncthreads();
  }

  [[nodiscard]] __device__ bool is_spare() const { return end_ == 0; }
  [[nodiscard]] __device__ int32_t row(int round) const { return first_row_ + round * kRowsAtOnce; }
  [[nodiscard]] __device__ int32_t col(int side = 0) const { return col_ + side * across(); }
  [[nodiscard]] __device__ bool is_inside(int round) const {
    return row(round) < end_ && col_ < job_.rounded_out.codes.cols;
  }
  [[nodiscard]] __device__ static bool leads() { return lane() % kLanesOfRow == 0; }

  /// The whole warp must call this, with zeros where it is not inside.
  __device__ __forceinline__ void store(int round, float (&values)[kCodes], int side = 0) const {
#pragma unroll
    for (int i = 0; i < kCodes && folds(); ++i)
      values[i] *= folded()[side * kRoundedBlock + lane() % kLanesOfRow * kCodes + i];
    const float scale = rounding_scale(float_from_bits(largest_of_block(values, kRoundedBlock)));
    if (!is_inside(round)) return;
    const auto& [codes, scales] = job_.rounded_out;
    *reinterpret_cast<uint4*>(row_of<uint8_t>(codes, row(round)) + col(side)) =
        encode(values, quick_inverse(scale));
    if (leads()) row_of<float>(scales, row(round))[col(side) / kRoundedBlock] = scale;
  }

 private:
  [[nodiscard]] __device__ bool folds() const { return kByExpert && job_.linear.packed.is_present; }
  [[nodiscard]] __device__ int32_t across() const {
    return static_cast<int32_t>(job_.rounded_out.codes.cols) / kSides;
  }
  __device__ static float* folded() { return reinterpret_cast<float*>(shared_memory<uint4>()); }

  const GemmJob& job_;
  int32_t col_;
  int32_t first_row_ = 0;
  int32_t end_ = 0;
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
    load_columns<T, kAligned>(row_of<T>(job.rows, greater(sources[i], 0)), own.col(),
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
/// rounds the pre-activation's gradient. If halves are not whole blocks, a thread has one side, and
/// the threads of a gate and of its up both work out the two.
template <class T, bool kInterleaved, int kSides>
__global__ void __launch_bounds__(kThreads, 3)
    differentiate_kernel(const __grid_constant__ GemmJob job) {
  constexpr int kColumns = kInterleaved ? kCodes / 2 : kCodes;
  const Share<true, kSides> own(job);
  if (own.is_spare()) return;
  const auto width = static_cast<int32_t>(job.rows.cols);
  const bool has_ups = !kInterleaved && kSides == 1 && own.col() >= width;
  const int32_t col = kInterleaved ? own.col() / 2 : own.col() - (has_ups ? width : 0);
  const FormulasFor<T> formulas(job.activation);
  const auto run_round = [&](auto kind, int round) {
    const int32_t row = own.row(round);
    Columns<T, kColumns> grads;
    Columns<T, kCodes> gates;
    Columns<T, kCodes> ups;
    float weight = 0;
    int32_t token = -1;
    if (own.is_inside(round)) {
      token = job.schedule.tokens[row], weight = job.weight<float>(row);
      grads.load(job.rows, row, col);
      gates.load(job.pre, row, kInterleaved ? own.col() : col);
      if (!kInterleaved && job.is_gated()) ups.load(job.pre, row, col + width);
    }
    if (token < 0) grads = {}, gates = ups = {};
    float values[kSides][kCodes];
    float weighted[kColumns];
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int at = kInterleaved ? 2 * i : i;
      const float up = kInterleaved ? gates[at + 1] : ups[i];
      const auto made = formulas.backward(kind, gates[at], up, grads[i], weight);
      values[kSides - 1][at + (kInterleaved ? 1 : 0)] = made.up;
      if (!has_ups) values[0][at] = made.gate;
      weighted[i] = made.weighted, dot += made.weight;
    }
    if (has_ups) dot = 0;
    dot = sum_of_lanes(dot, kLanesOfRow);
    if (own.is_inside(round) && !has_ups) Columns<T, kColumns>::store(job.out, row, col, weighted);
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      if (own.is_inside(round)) {
        Columns<T, kCodes>::store(job.grad_pre, row, own.col(side), values[side]);
        if (own.leads())
          row_of<float>(job.dots, row)[own.col(side) / kRoundedBlock] = side == 0 ? dot : 0;
      }
      own.store(round, values[side], side);
    }
  };
  formulas.visit_kind([&](auto kind) {
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) run_round(kind, round);
  });
}

template <class T>
void launch_rounding(const Cuda& device, const GemmJob& job) {
  const Matrix& scales = job.rounded_out.scales;
  const int64_t blocks = job.schedule.most_tiles * scales.cols;
  const Block block(kThreads, kThreads * sizeof(float));
  if (job.epilogue == Epilogue::kActivateBackward) {
    if (job.activation.layout == Activation::Layout::kInterleaved)
      return launch<differentiate_kernel<T, true, 1>>(device, blocks, block, job);
    return job.is_gated() && job.rows.cols % kRoundedBlock == 0
               ? launch<differentiate_kernel<T, false, 2>>(device, blocks / 2, block, job)
               : launch<differentiate_kernel<T, false, 1>>(device, blocks, block, job);
  }
  visit_alignment({job.rows}, [&]<class Aligned>(Aligned) {
    job.linear.packed.is_present
        ? launch<round_kernel<T, Aligned::value, true>>(device, blocks, block, job)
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
