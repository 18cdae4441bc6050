// The second producer warpgroup converts the scales, which it loads a stage ahead. One warpgroup
// would take too long over both this and the copies.
#pragma once

#include "cuda/gemm/sm90/packed/tiles.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

/// `Scales` begins a tile, loads a stage's scales, and stores them in its table.
template <class C, class Scales>
__device__ __forceinline__ void produce_scales(const Launch& launch, int warp) {
  Scales scales(launch);
  typename C::State state;
  const auto end_stage = [&] { state.full().arrive(), state.advance(); };
  // A LoRA's stages have no scales, and neither has the one that ends the work.
  const auto pass_stage = [&] { state.await_empty(), end_stage(); };
  const auto start = [&](const GemmTile& first) { scales.begin(first), scales.load(0); };
  const auto visit = [&](const GemmTile&, const GemmTile& next) {
    const int32_t size_k = launch.job.size_k() * (kStageK / C::kStageColumns);
#pragma unroll 1
    for (int32_t first_k = 0; first_k < size_k; first_k += kStageK) {
      state.await_empty();
      scales.store(C::scales_of(state), size_k - first_k);
      end_stage();
      const bool is_last = first_k + kStageK >= size_k;
      if (is_last) scales.begin(next);
      scales.load(is_last ? 0 : first_k + kStageK);
    }
#pragma unroll 1
    for (int32_t first_k = 0; first_k < launch.job.low_size_k(); first_k += kLowStageK)
      pass_stage();
  };
  for_each_tile(launch, shared_memory<typename C::Shared>()->upcoming[warp], start, visit);
  pass_stage();
}

/// Each thread loads eight of a stage's scales, and writes two records.
template <class C>
class WeightScales {
 public:
  __device__ explicit WeightScales(const Launch& launch)
      : launch_(launch), packed_(launch.job.linear.packed) {}

  __device__ __forceinline__ void begin(const GemmTile& tile) {
    own_ = ExpertScales(packed_, tile.expert);
    expert_ = tile.expert;
    has_pairs_ = true;
    // Without `opaque`, nvcc keeps parts of these indices in registers, of which there are few.
    const int first_quad = opaque(quad(0));
#pragma unroll
    for (int i = 0; i < kFirsts; ++i) {
      first_[i] = C::kIsAdjoint
                      ? index_of(k_in_stage() + i, tile.col + thread() % 8 * kRun)
                      : index_of(launch_.outputs.at(tile, first_quad + i / 4 * kQuads / 2, i % 4),
                                 k_in_stage());
    }
  }

  /// Beyond the weight, this loads any of the expert's scales.
  __device__ __forceinline__ void load(int32_t first_k) {
    pending_.template load<Format>(own_, [&](int i) {
      const uint32_t later =
          C::kIsAdjoint ? index_of(first_k + i / 2 * 8, 0) : index_of(0, first_k);
      return lesser(first_[i % kFirsts] + later, launch_.last_scale);
    });
    if (kHasRowScales) row_scale_ = packed_.row_scale(expert_, first_k + thread());
  }

  /// `left` is the rest of K, from the stage's start on.
  __device__ __forceinline__ void store(ScaleTable& table, int32_t left) {
    // Beyond K, a factor of 0 keeps an overflow from meeting the tokens' zeros.
    const auto is_live = [&](int i) {
      return left > k_in_stage() + (C::kIsAdjoint ? i / 2 * 8 : 0);
    };
    if constexpr (kHasTwoScales<Format>) {
      return store_two_scales(table, is_live);
    } else if constexpr (C::kHasPairs) {
      uint32_t factors[kCount / 2];
      const bool is_exact =
          pending_.template as_pairs<T, Format, Own::kShift>(packed_.scales.dtype, factors);
      has_pairs_ = all_threads(1, kWarpgroupThreads, has_pairs_ && is_exact);
      if (thread() == 0) table.has_pairs = has_pairs_ ? 1 : 0;
      if (has_pairs_) [[likely]] {
        const auto factor = [&](int p) { return is_live(2 * p) ? factors[p] : 0; };
        const auto offset = [&](int p) {
          return kHasZeros ? Own::offsets(pending_.zero_pair(p)) : 0;
        };
        if constexpr (C::kIsAdjoint) {
          table.records[record_at(0)] = {factor(0), factor(1), factor(2), factor(3)};
          if (kHasZeros) table.records[record_at(1)] = {offset(0), offset(1), offset(2), offset(3)};
        } else {
          table.records[record_at(0)] = {factor(0), factor(1), offset(0), offset(1)};
          table.records[record_at(1)] = {factor(2), factor(3), offset(2), offset(3)};
        }
        return;
      }
    }
    Scale scales[kCount];
    pending_.template convert<Format>(packed_.scales.dtype, scales);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto item = [&](int w) { return C::kIsAdjoint ? 2 * w + r : 4 * r + w; };
      const auto factor = [&](int w) {
        return is_live(item(w)) ? bits_of_float(scales[item(w)].factor) : 0;
      };
      const auto zero = [&](int w) { return scales[item(w)].zero << 8 * w; };
      table.records[record_at(r)] = {factor(0), factor(1), factor(2), factor(3)};
      if (kHasZeros) table.zeros[record_at(r)] = zero(0) | zero(1) | zero(2) | zero(3);
    }
  }

 private:
  using T = typename C::T;
  using Format = typename C::Format;
  using Own = typename C::Dequantizer::Own;
  static constexpr bool kHasZeros = Format::kInfo.has_zeros;
  static constexpr bool kHasRowScales = C::kIsAdjoint && Format::kInfo.has_row_scales;
  static constexpr int kCount = 8;
  static constexpr int kFirsts = C::kIsAdjoint ? 2 : kCount;

  __device__ static uint32_t thread() { return threadIdx.x % kWarpgroupThreads; }
  __device__ static int quad(int record) { return thread() / kStageRuns + record * kQuads / 2; }
  __device__ static int run() { return C::kIsAdjoint ? thread() / kWarp : thread() % kStageRuns; }
  __device__ static int k_in_stage() { return run() * kRun + (C::kIsAdjoint ? lane() / 8 * 2 : 0); }
  __device__ static int record_at(int r) {
    return C::kIsAdjoint ? ScaleTable::adjoint_at(run(), thread() % 8, lane() / 8, r)
                         : ScaleTable::forward_at(run(), quad(r));
  }

  /// Blocks are powers of two, so the indices of a stage and of a place within it add up.
  [[nodiscard]] __device__ uint32_t index_of(uint32_t row, uint32_t col) const {
    return (row >> packed_.row_shift) * static_cast<uint32_t>(packed_.scales.stride) +
           (col >> packed_.col_shift);
  }

  template <class IsLive>
  __device__ __forceinline__ void store_two_scales(ScaleTable& table, IsLive is_live) const {
    const auto factor = [&](int p, int half) {
      const uint32_t bytes = permute_bytes(pending_.two_scales(2 * p),
                                           pending_.two_scales(2 * p + 1), 0x40 + half * 0x11);
      return deferring_pair<T, Own::kShift>(is_live(2 * p) ? bytes : 0);
    };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      table.records[record_at(r)] =
          C::kIsAdjoint ? uint4{factor(0, r), factor(1, r), factor(2, r), factor(3, r)}
                        : uint4{factor(2 * r, 0), factor(2 * r + 1, 0), factor(2 * r, 1),
                                factor(2 * r + 1, 1)};
    }
    if (kHasRowScales)
      table.zeros[ScaleTable::row_scale_at(thread())] =
          bits_of_float(row_scale_ * (1 << kDeferredShift));
  }

  const Launch& launch_;
  const Packed& packed_;
  bool has_pairs_ = true;
  ExpertScales own_;
  int32_t expert_ = 0;
  float row_scale_ = 1;
  /// These are the indices of the thread's scales in the tile's first stage.
  uint32_t first_[kFirsts];
  PendingScales<kCount> pending_;
};

}  // namespace tokenyard::detail::cuda::sm90::packed
