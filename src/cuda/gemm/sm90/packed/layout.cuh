// This is the packed kernel's shared memory, and the map from a tile's outputs to its threads.
//
// The four lanes of a quad hold the same four outputs, for different tokens. A tile has 64 quads.
#pragma once

#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/sm90/maps.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

constexpr int kTileOutputs = 256;
constexpr int kQuads = kTileOutputs / 4;
/// wgmma's width follows a tile's tokens in steps of this many.
constexpr int kTokenStep = 16;
constexpr int kTileBatch = 16;
constexpr int kStageK = 2 * kBox;
constexpr int kStageRuns = kStageK / kRun;
/// A stage of a LoRA has this much of its rank, which fills the room of 4-bit codes.
constexpr int kLowStageK = 32;
/// A stage has one or two boxes of tokens, and then the codes.
constexpr int kTokenBoxBytes = kTileRows * kRowBytes;
/// Tokens that are not gathered come by TMA, so many rows for each producer warp.
constexpr int kRowsOfTokenBox = kTileRows / kProducerWarps;
static_assert(kTileOutputs / kConsumerWarps == kDotColumns);

/// Each half is one wgmma's. `accumulator` finds a value in them.
using Accumulators = float[2][kTileRows / 2];

/// This is the quad's i-th output for the lane's j-th token.
__device__ __forceinline__ float& accumulator(Accumulators& all, int i, int j) {
  return all[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
}

/// This is where the lane's j-th token stands among the tile's.
__device__ __forceinline__ int token_of(int j) { return j / 2 * 8 + lane() % 4 * 2 + j % 2; }

/// The forward kernel chooses a quad's outputs so that the epilogue can store them from registers.
/// They are four neighbours, or for an activation two neighbouring gates and then their ups.
struct QuadOutputs {
  int32_t per_col;
  int32_t per_quad;
  int32_t own[4];

  explicit QuadOutputs(const GemmJob& job) {
    const bool is_linear = job.epilogue == Epilogue::kLinear;
    const GatedTile tile = job.outputs_of(0, kTileOutputs);
    const int third = is_linear ? 2 : job.is_gated() ? tile.up_place(0) : kTileOutputs / 2;
    per_col = tile.gate_place(1);
    per_quad = is_linear ? 4 : 2 * per_col;
    for (int i = 0; i < 4; ++i) own[i] = tile.output(i % 2 * per_col + i / 2 * third);
  }

  /// This is the weight's output that is a quad's i-th. It may lie beyond the end.
  [[nodiscard]] __device__ int32_t at(const GemmTile& tile, int quad, int i) const {
    return tile.col * per_col + quad * per_quad + own[i];
  }
};

struct Launch {
  GemmJob job;
  TileOrder order;
  QuadOutputs outputs;
  /// This is the index of an expert's last scale.
  uint32_t last_scale;
};

/// The producer converts each stage's scales into records, which a consumer reads with one load.
///
/// Forward, a record has a run's scales for a quad's four outputs. In the adjoint, a lane has four
/// pairs of the weight's rows in each run of K, and two records for them.
///
/// The factors are 16-bit values while all of a tile's so far are exact in those, and else floats.
/// With 16 bits, the offsets of the zeros follow the factors. With floats, the adjoint has a record
/// for each row of its pairs.
///
/// With two scales for each run, the factors are always 16-bit, and those of the run's second half
/// take the offsets' place.
struct ScaleTable {
  /// The padding spreads the producer's stores over the banks.
  static constexpr int kRunStride = kQuads + 2;
  static constexpr int kRecords = kStageRuns * kRunStride;

  uint4 records[kRecords];
  /// Beside floats, these bytes are a record's zeros. With row scales, the adjoint has those here.
  uint32_t zeros[kRecords];
  uint32_t has_pairs;

  /// A lane finds the scales of its pairs' first rows in one vector, and their second in the next.
  __device__ static int row_scale_at(int k) { return k / kRun * kRun + k % 8 * 4 + k / 8 % 4; }

  __device__ static int forward_at(int run, int quad) { return run * kRunStride + quad; }
  __device__ static int adjoint_at(int run, int warp, int lane_of_quad, int second) {
    return run * kRunStride + second * 32 + lane_of_quad * 8 + (warp ^ lane_of_quad);
  }
};

/// In an FP8 product, a stage has a token's scale times the weight's, for each consumer warpgroup.
/// A vector holds those of a lane's four tokens of one step.
struct FactorTable {
  uint4 factors[2][kTileRows / kTokenStep][4];

  __device__ void set(int warpgroup, int token, float factor) {
    uint4& vector = factors[warpgroup][token / kTokenStep][token % 8 / 2];
    (&vector.x)[token / 8 % 2 * 2 + token % 2] = bits_of_float(factor);
  }
};

/// Two warps gather a run of the activation for a step of tokens here. Its rows are padded.
struct alignas(16) ActivationBuffer {
  uint16_t values[kTokenStep][kRun + 8];
};

/// With IsFp8, the tokens are codes too, and the job counts them in pairs.
template <class Element, class WeightFormat, bool IsAdjoint, bool IsFp8 = false>
struct Config {
  using T = Element;
  using Format = WeightFormat;
  static constexpr bool kIsAdjoint = IsAdjoint;
  static constexpr bool kIsFp8 = IsFp8;
  static constexpr int kTokenBoxes = kIsFp8 ? 1 : 2;
  static constexpr int kCodesAt = kTokenBoxes * kTokenBoxBytes;
  /// A stage has so many of the job's columns.
  static constexpr int kStageColumns = kTokenBoxes * kBox;
  using Table = std::conditional_t<kIsFp8, FactorTable, ScaleTable>;
  /// A run of codes has this many 16-byte vectors.
  static constexpr int kVectors = RunCodes<Format>::kVectors;
  /// The adjoint's pairs come from two rows of codes, which a transposing load puts in one word.
  using Dequantizer =
      RunDequantizer<T, Format, 8, kIsAdjoint ? Pairing::kHalfWordApart : kQuickestPairing<Format>>;
  /// FP8's scales are seldom exact in 16 bits, so it has no main loop for pairs.
  static constexpr bool kHasPairs = Dequantizer::kCanScalePairs && !std::is_same_v<Format, Fp8>;

  /// Each producer warp loads one box of a stage's codes. Forward, that has one output of each
  /// quad.
  static constexpr int kCodeBoxBytes = kTileOutputs * kStageK / Format::kPerByte / kProducerWarps;
  static constexpr int kCodeRowBytes = kIsAdjoint ? kRowBytes : kStageK / Format::kPerByte;

  /// In the adjoint, a quad has two pairs of neighbouring outputs, which start this far apart.
  static constexpr int kSecondPair = kIsAdjoint && kVectors == 2 ? 16 : 2;
  __device__ static int first_output(int warp) {
    return warp * kRun + lane() / 4 * (kSecondPair == 2 ? 4 : 2);
  }

  struct Shared {
    static constexpr int kCluster = 1;
    /// As many stages as fit.
    static constexpr int kStages = kVectors == 1 || kIsFp8 ? 4 : 3;
    static constexpr int kStageBytes = kCodesAt + kProducerWarps * kCodeBoxBytes;

    char stages[kStages][kStageBytes];
    Table scales[kStages];
    ActivationBuffer activations[kConsumerWarps / 2][2];
    RingStorage<kStages> ring;
    GemmTile upcoming[2 * kProducerWarps][kTileBatch];
  };
  using State = PipelineState<Shared>;

  __device__ static Table& scales_of(const State& state) {
    return shared_at<Table>(state.base + offsetof(Shared, scales) + state.stage() * sizeof(Table));
  }
};

/// A LoRA's second factor comes in boxes of this many bytes, laid out as codes are.
constexpr int kLowBoxBytes = kTileOutputs * kLowStageK * 2 / kProducerWarps;

struct Maps {
  CUtensorMap rows;
  CUtensorMap codes;
  CUtensorMap low;
};

template <class C>
Maps maps_of(const GemmJob& job) {
  const auto box = [&](uint32_t bytes, uint32_t row_bytes) {
    const auto step = static_cast<uint32_t>(C::kIsAdjoint ? 1 : QuadOutputs(job).per_quad);
    return BoxShape{bytes / row_bytes, row_bytes, step};
  };
  const int32_t experts = job.schedule.num_experts;
  const Packed& packed = job.linear.packed;
  return {
      map_of(job.gathers ? ConstMatrix() : job.rows, {kRowsOfTokenBox}),
      map_of(packed.codes, box(C::kCodeBoxBytes, C::kCodeRowBytes), packed.entries.count(experts),
             packed.expert_stride),
      map_of(job.low_linear.weight, box(kLowBoxBytes, C::kIsAdjoint ? kRowBytes : 2 * kLowStageK),
             experts, job.low_linear.expert_stride)};
}

}  // namespace tokenyard::detail::cuda::sm90::packed
