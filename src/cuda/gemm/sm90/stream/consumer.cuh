// A consumer warp dequantises its rows of each piece in registers, multiplies them by the team's
// inputs, and finishes the accumulators.
//
// A lane has two rows: a gate and its up, or else the same place in both halves of the tile.
#pragma once

#include <cstdint>

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/sm90/stream/ring.cuh"

namespace tokenyard::detail::cuda::sm90::stream {

template <class T, class Format>
class Consumer {
 public:
  __device__ explicit Consumer(const Launch& launch)
      : launch_(launch), job_(launch.job), packed_(job_.linear.packed) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      places_[i] = opaque(row(i) * stage_.kRowCodeBytes + quarter() * int{sizeof(Codes)});
  }

  __device__ __forceinline__ void run() {
    Piece piece = Lookup(launch_, blockIdx.x).piece();
    stage_.await_ticket();
    begin(piece, stage_.ticket().entry);
    while (piece.expert >= 0) {
      Accumulators accumulators = {};
      multiply(accumulators, piece.count);
      const Ticket::Next next = stage_.ticket().next;
      begin({next.expert, next.col, next.count, 0}, next.entry);
      finish(accumulators, piece);
      stage_.empty().arrive();
      stage_.advance();
      piece = {uniform(next.expert), uniform(next.col), uniform(next.count), 0};
    }
  }

 private:
  /// Each group has two members' values of the lane's first row, and then of its second. A team
  /// fills only the first half of the array, and the rest takes no registers.
  using Accumulators = float[kTeamSlots];
  using Codes = RunCodes<Format>;
  using Runs = RunDequantizer<T, Format, 2, kQuickestPairing<Format>, true>;
  using Weights = uint4[kStageK / 16];
  static constexpr int kHalf = kOutputs / 2;

  __device__ static int quarter() { return lane() % 4; }
  __device__ static int column() { return static_cast<int>(threadIdx.x / 4); }

  /// This is one of the lane's two rows of the codes.
  [[nodiscard]] __device__ int row(int i) const {
    const bool alternates = job_.activation.layout == Activation::Layout::kInterleaved;
    return alternates ? 2 * column() + i : column() + i * kHalf;
  }

  /// The accumulators of a row beyond the end are not used.
  [[nodiscard]] __device__ int32_t output(const Piece& piece, int i) const {
    return lesser(output_at(job_, piece, row(i)), packed_.rows - 1);
  }

  /// This asks for a piece's first scales. The leader has looked its entry up, as that would take
  /// more registers than a consumer has.
  __device__ __forceinline__ void begin(const Piece& piece, int32_t entry) {
    Packed by_entry = packed_;
    by_entry.entries = {};
    own_ = ExpertScales(by_entry, greater(uniform(entry), 0));
#pragma unroll
    for (int i = 0; i < 2; ++i) scale_rows_[i] = ExpertScales::of_row(packed_, output(piece, i));
    k_ = quarter() * kRun;
    load_scales();
  }

  __device__ __forceinline__ void load_scales() {
    const uint32_t col = ExpertScales::of_col(packed_, k_);
    scales_.template load<Format>(own_, [&](int i) { return scale_rows_[i] + col; });
  }

  /// This serves a stage whose ticket the warp has not read.
  __device__ __forceinline__ static void release(Barrier empty) {
    __syncwarp();
    if (elect()) empty.arrive(kWarp);
  }

  /// A step's products stay in flight while the next one's codes and scales are fetched. It leaves
  /// the last stage, with the ticket, to the caller.
  __device__ __forceinline__ void multiply(Accumulators& accumulators, int count) {
    Barrier previous{};
#pragma unroll 1
    for (int32_t step = 0;; stage_.advance()) {
      stage_.await_full();
      const Codes codes[] = {shared_at<Codes>(stage_.codes() + places_[0]),
                             shared_at<Codes>(stage_.codes() + places_[1])};
      wgmma_wait(accumulators);
      if (step > 0) release(previous);
      Weights weights;
      dequantize(Runs(own_.dtype, scales_, k_ < packed_.cols), codes, weights);
      k_ += kStageK;
      load_scales();
      if (count <= 16) {
        start_products<16>(accumulators, weights);
      } else if (count <= 32) {
        start_products<32>(accumulators, weights);
      } else {
        start_products<64>(accumulators, weights);
      }
      if (Format::kBits == 8) wgmma_wait(accumulators);  // Its codes need those registers.
      if (++step == launch_.steps) break;
      previous = stage_.empty();
    }
    wgmma_wait(accumulators);
  }

  /// Warps may dequantize in different ways, so the products must stay outside.
  __device__ __forceinline__ static void dequantize(const Runs& runs, const Codes (&codes)[2],
                                                    Weights& weights) {
    runs.with_dequantizer([&](auto dequantize_run) {
      uint4 upper[kRun / 8];
      dequantize_run(0, codes[0], [&](int v, uint4 vector) { upper[v] = vector; });
      dequantize_run(1, codes[1], [&](int v, uint4 lower) {
        weights[2 * v] = {upper[v].x, lower.x, upper[v].y, lower.y};
        weights[2 * v + 1] = {upper[v].z, lower.z, upper[v].w, lower.w};
      });
    });
  }

  template <int kMembers>
  __device__ __forceinline__ void start_products(Accumulators& accumulators,
                                                 const Weights& weights) const {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kStageK / 16; ++i) {
      const uint32_t offset = i / 4 * kBoxBytes + i % 4 * 32;
      wgmma<T, kMembers>(accumulators, weights[i],
                         matrix_descriptor<kBoxBytes>(stage_.inputs(), offset));
    }
    wgmma_commit();
  }

  /// This calls visit(the member's row of the result, its routing weight, the lane's two
  /// accumulators).
  template <class Visit>
  __device__ __forceinline__ void for_each_member(Accumulators& accumulators, int count,
                                                  const float (&biases)[2], Visit visit) const {
#pragma unroll 1
    for (int first = 0;;) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Ticket::Member member =
            stage_.ticket().members[first + i / 2 * kGroupSlots + 2 * quarter() + i % 2];
        const float* own = accumulators + i / 2 * 4 + i % 2;
        if (member.slot < 0) continue;
        visit(row_of<T>(job_.out, member.slot), member.weight, own[0] + biases[0],
              own[2] + biases[1]);
      }
      first += 2 * kGroupSlots;
      if (first >= count) break;
#pragma unroll
      for (int i = 0; i + 8 < kTeamSlots / 2; ++i) accumulators[i] = accumulators[i + 8];
    }
  }

  __device__ __forceinline__ void finish(Accumulators& accumulators, const Piece& piece) const {
    if constexpr (Format::kInfo.has_row_scales) {
      const float scales[] = {deferred_scale(packed_, piece.expert, output(piece, 0)),
                              deferred_scale(packed_, piece.expert, output(piece, 1))};
#pragma unroll
      for (int i = 0; i < kTeamSlots / 2; ++i) accumulators[i] *= scales[i / 2 % 2];
    }
    float biases[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (job_.linear.bias.data != nullptr)
        biases[i] = widen(row_of<T>(job_.linear.bias, piece.expert)[output(piece, i)]);
    }
    const int32_t col = piece.col + column();
    const int32_t left = static_cast<int32_t>(job_.out.cols) - col;
    if (!job_.is_first) {
      return for_each_member(accumulators, piece.count, biases,
                             [&](T* out, float weight, float upper, float lower) {
                               if (left > 0) out[col] = narrow<T>(upper * weight);
                               if (left > kHalf) (out + col)[kHalf] = narrow<T>(lower * weight);
                             });
    }
    // The padding of the second product's inputs gets zeros.
    const bool has_two = !job_.is_gated() && piece.col + kHalf < job_.out.cols;
    const int32_t place = piece.col + job_.wide.down_order.place(column());
    const FormulasFor<T> formulas(job_.activation);
    formulas.visit_kind([&](auto kind) {
      for_each_member(
          accumulators, piece.count, biases, [&](T* out, float, float upper, float lower) {
            out += place;
            out[0] = narrow<T>(left > 0 ? formulas.forward(kind, upper, lower) : 0);
            if (has_two)
              out[kHalf] = narrow<T>(left > kHalf ? formulas.forward(kind, lower, 0) : 0);
          });
    });
  }

  const Launch& launch_;
  const StreamJob& job_;
  const Packed& packed_;
  Stage<Format> stage_;
  /// These say where the lane's runs lie in a stage's codes, and along K.
  int32_t places_[2];
  int32_t k_ = 0;
  ExpertScales own_;
  uint32_t scale_rows_[2] = {};
  PendingScales<2> scales_;
};

}  // namespace tokenyard::detail::cuda::sm90::stream
