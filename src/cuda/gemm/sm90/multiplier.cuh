// A warpgroup that multiplies 64 rows of each tile, and finishes them in its registers.
#pragma once

#include <cstdint>

#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/sm90/codes.cuh"
#include "cuda/gemm/sm90/outbox.cuh"

namespace tokenyard::detail::cuda::sm90 {

template <class T, Epilogue kEpilogue, bool kAcrossB, bool kIsPacked>
class Multiplier {
 public:
  /// `warp` counts through both groups, and must be known to be the same in all lanes.
  __device__ Multiplier(const Maps& maps, const Launch& launch, int warp)
      : maps_(maps),
        job_(launch.job),
        group_(warp / 4),
        warp_(warp % 4),
        outbox_(maps, job_, group_, warp_),
        code_turn_(turn_.base, warp / 2) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      turn_.await_full();
      const auto [tile, steps] = turn_.ticket();
      if (tile.expert < 0) break;
      const bool has_rows = kIsGradient ? tile.row + group_ * kPanel < job_.rows.cols
                                        : tile.begin + group_ * kPanel < tile.end;
      if (!has_rows) {
        const int stages = greater(steps, 1) + (kEpilogue == Epilogue::kActivateBackward ? 4 : 0);
        with_decoder(tile, [&](auto decode) { skip(stages, decode); });
        continue;
      }
      const Rows rows = kIsGradient ? Rows{} : look_up_rows(tile);
      WarpgroupSums sums;
      // If wgmma reads registers that were never set, ptxas may serialise all of them.
#pragma unroll
      for (float& sum : sums) sum = opaque(0.0F);
      with_decoder(tile, [&](auto decode) { multiply(sums, steps, decode); });
      if constexpr (kEpilogue == Epilogue::kLinear || kEpilogue == Epilogue::kActivate) {
        if (job_.linear.bias.data != nullptr) add_bias(sums, tile);
      }
      if constexpr (kEpilogue == Epilogue::kLinear) {
        outbox_.hold(tile, rows.first, [&](int i) { return sums[i] * rows.weights[i / 2 % 2]; });
      } else if constexpr (kEpilogue == Epilogue::kActivate) {
        activate(sums, tile, rows);
      } else if constexpr (kEpilogue == Epilogue::kActivateBackward) {
        const FormulasFor<T> formulas(job_.activation);
        formulas.visit_kind([&](auto kind) { differentiate(kind, sums, tile, rows); });
      } else {
        outbox_.hold(tile, tile.row + group_ * kPanel, [&](int i) { return sums[i]; });
      }
      if (kHolds && !kKeeps) {
        while (!outbox_.is_empty()) outbox_.send_next();
      }
    }
    while (kKeeps && !outbox_.is_empty()) outbox_.send_next();
    await_stores();
  }

 private:
  using Layout = Activation::Layout;
  static constexpr bool kIsGradient = kEpilogue == Epilogue::kWeightGradient;
  static constexpr bool kHolds = kEpilogue != Epilogue::kActivateBackward;
  /// Whether results wait in registers for the next tile's products. Decoding needs those
  /// registers.
  static constexpr bool kKeeps = kHolds && !kIsPacked;
  static constexpr bool kMayLackDepth = kIsGradient || !kHolds;

  /// The warp's rows, and what a lane needs to know of its own two.
  struct Rows {
    int32_t first;
    int32_t end;
    float weights[2] = {1, 1};
    int32_t tokens[2] = {0, 0};
  };

  [[nodiscard]] __device__ __forceinline__ Rows look_up_rows(const GemmTile& tile) const {
    Rows rows{tile.begin + group_ * kPanel + warp_ * kPatchRows, tile.end};
    if (kEpilogue == Epilogue::kLinear) rows.weights[0] = rows.weights[1] = job_.scale;
    constexpr bool kIsBackward = kEpilogue == Epilogue::kActivateBackward;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int32_t row = rows.first + lane() / 4 + 8 * h;
      if (row >= rows.end) continue;
      if (kIsBackward || (kEpilogue == Epilogue::kLinear && job_.is_weighted))
        rows.weights[h] = job_.template weight<float>(row);
      if (kIsBackward) rows.tokens[h] = job_.schedule.tokens[row];
    }
    return rows;
  }

  /// Calls visit(decode), where decode(step) fills the current stage's B if that is packed.
  template <class Visit>
  __device__ __forceinline__ void with_decoder(const GemmTile& tile, Visit visit) {
    if constexpr (kIsPacked) {
      const int steps = (job_.size_k() + kPanel - 1) / kPanel;
      visit_format(job_.linear.packed.format, [&](auto format) {
        PanelDecoder<T, decltype(format), kAcrossB> decoder(job_, tile, code_turn_,
                                                            4 * group_ + warp_);
        visit([&](int step) {
          if (step < steps) [[likely]]
            decoder.decode(turn_.b());
        });
      });
    } else {
      visit([](int) {});
    }
  }

  template <class Decode>
  __device__ __forceinline__ void skip(int stages, Decode decode) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i, turn_.advance()) {
      decode(i);
      turn_.await_full();
      __syncwarp();
      turn_.release();
    }
  }

  __device__ __forceinline__ void add_bias(WarpgroupSums& sums, const GemmTile& tile) const {
    const TileOutputs outputs(job_, tile);
    const auto count = static_cast<int32_t>(job_.linear.bias.cols);
    const T* bias = row_of<T>(job_.linear.bias, tile.expert);
#pragma unroll
    for (int j = 0; j < kTileSums / 8; ++j) {
      const int32_t output = outputs.at(8 * j) + lane() % 4 * 2;
      const auto pair = output < count ? *reinterpret_cast<const uint32_t*>(bias + output) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * j + i] += half_of<T>(pair, i % 2);
    }
  }

  /// One stage's products stay in flight while the next one's are started.
  template <class Decode>
  __device__ __forceinline__ void multiply(WarpgroupSums& sums, int steps, Decode decode) {
    constexpr int kStepOfA = (kIsGradient ? 16 * kRowBytes : 32) >> 4;
    constexpr int kStepOfB = (kAcrossB ? 16 * kRowBytes : 32) >> 4;
#pragma unroll 1
    for (int step = 0; step < greater(steps, 1); ++step, turn_.advance()) {
      decode(step);
      const uint64_t a = descriptor<kPanelBytes>(turn_.a() + group_ * kPanelBytes);
      const uint64_t b = descriptor<kPanelBytes>(turn_.b());
      turn_.await_full();
      if (kIsPacked || kEpilogue != Epilogue::kLinear) fence_for_async();  // threads wrote some
      begin_products();
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        wgmma<T, kIsGradient, kAcrossB>(sums, a + k * kStepOfA, b + k * kStepOfB,
                                        k > 0 || step > 0);
      }
      commit_products();
      if (step > 0) turn_.previous().release();
      while (kKeeps && !outbox_.is_empty()) {
        outbox_.send_next();
        if (step + 1 < steps) break;
      }
    }
    await_products(sums);
    turn_.previous().release();
    if constexpr (kHolds) outbox_.forget();
    // Such a stage held only a ticket. Skipping its products would cost the loop its overlap.
    if (kMayLackDepth && steps == 0) {
#pragma unroll
      for (float& sum : sums) sum = opaque(0.0F);
    }
  }

  __device__ __forceinline__ void activate(WarpgroupSums& sums, const GemmTile& tile,
                                           const Rows& rows) {
    const Layout layout = job_.activation.layout;
    const FormulasFor<T> formulas(job_.activation);
    if (layout == Layout::kHalves && formulas.is_swiglu()) return swiglu(sums, tile, rows);
    // A pass makes one panel. Its sums are picked out first, so that the formulas stand once.
#pragma unroll 1
    for (int p = 0; p < (job_.is_gated() ? 2 : 4); ++p) {
      Patch result;
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        float gates[kPerPanel / 2];
        float ups[kPerPanel / 2];
        pick(sums, (layout == Layout::kInterleaved ? 8 : 0) + 2 * p + half, gates, ups);
#pragma unroll
        for (int j = 0; j < 2; ++j) result.squares[j] = result.squares[2 + j];
        formulas.visit_kind([&](auto kind) {
#pragma unroll
          for (int w = 0; w < 8; ++w) {
            result.squares[2 + w / 4].words[w % 4] =
                narrow_pair<T>(formulas.forward(kind, gates[2 * w], ups[2 * w]),
                               formulas.forward(kind, gates[2 * w + 1], ups[2 * w + 1]));
          }
        });
      }
      if (layout == Layout::kInterleaved) sort_columns(result);
      outbox_.send(Target<T>::out(maps_, job_), {tile.col + p * kPanel, rows.first, 0}, rows.end,
                   [&](SharedAddress to) { result.store(to); });
    }
    if (job_.pre.data != nullptr) outbox_.hold(tile, rows.first, [&](int i) { return sums[i]; });
  }

  /// Nearly every model takes this way, which has no loop and picks nothing out.
  __device__ __forceinline__ void swiglu(const WarpgroupSums& sums, const GemmTile& tile,
                                         const Rows& rows) {
    const FormulasFor<T> formulas(job_.activation);
    const auto value = [&](int i) {
      return formulas.forward(typename FormulasFor<T>::Swiglu{}, sums[i], sums[2 * kPerPanel + i]);
    };
    if (job_.pre.data == nullptr) return outbox_.template hold<2>(tile, rows.first, value);
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Patch result = Patch::rounded<T>([&](int i) { return value(kPerPanel * p + i); });
      outbox_.send(Target<T>::out(maps_, job_), {tile.col + p * kPanel, rows.first, 0}, rows.end,
                   [&](SharedAddress to) { result.store(to); });
    }
    if (job_.pre.data != nullptr) outbox_.hold(tile, rows.first, [&](int i) { return sums[i]; });
  }

  /// Runs 0 to 7 are 32 columns each, with any ups 128 further on. Runs 8 to 11 are interleaved: a
  /// pair of gates then has the columns lane % 4 and four more, of each eight.
  __device__ __forceinline__ static void pick(const WarpgroupSums& sums, int run,
                                              float (&gates)[16], float (&ups)[16]) {
    visit_index<12>(run, [&](auto index) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = (index - 8) * 32 + i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
        gates[i] = opaque(sums[index < 8 ? 16 * index + i : pair]);
        ups[i] = opaque(sums[index < 8 ? (16 * index + 64 + i) % 128 : pair + 1]);
      }
    });
  }

  __device__ __forceinline__ static void sort_columns(Patch& patch) {
    const int source = lane() / 4 * 4 + lane() % 2 * 2;
    const uint32_t halves = lane() % 4 < 2 ? 0x5410 : 0x7632;
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      uint32_t& word = patch.squares[w / 4].words[w % 4];
      word = __byte_perm(shuffle(word, source), shuffle(word, source + 1), halves);
    }
  }

  /// Each panel of the pre-activation arrives in a stage. Its gradient is written over it, the
  /// weighted activation takes A's place, and the stage is released once they have left.
  template <class Kind>
  __device__ __forceinline__ void differentiate(Kind kind, WarpgroupSums& sums,
                                                const GemmTile& tile, const Rows& rows) {
    const bool has_padding = ballot(rows.tokens[0] < 0 || rows.tokens[1] < 0) != 0;
    // Two passes of two panels are the balance between moving registers and the size of the code.
#pragma unroll 1
    for (int first = 0; first < 4; first += 2) {
#pragma unroll
      for (int p = 0; p < 2; ++p, turn_.advance()) {
        const int32_t col = tile.col + (first + p) * kPanel;
        turn_.await_full();
        if (col < job_.width() && rows.first < rows.end)
          differentiate_panel(kind, sums + p * kPerPanel, col, rows, has_padding);
        commit_stores();
        await_store_reads<1>();
        __syncwarp();
        if (first + p > 0) turn_.previous().template release<true>();
      }
#pragma unroll
      for (int i = 0; i < 2 * kPerPanel; ++i) sums[i] = sums[2 * kPerPanel + i];
    }
    await_store_reads<0>();
    __syncwarp();
    turn_.previous().template release<true>();
  }

  template <class Kind>
  __device__ __forceinline__ void differentiate_panel(Kind kind, const float* sums, int32_t col,
                                                      const Rows& rows, bool has_padding) {
    const SharedAddress pre = turn_.b() + 2 * group_ * kPanelBytes + warp_ * kPatchBytes;
    const SharedAddress own = turn_.a() + group_ * kPanelBytes + warp_ * kPatchBytes;
    const PreSquares squares{pre, job_.activation.layout == Layout::kInterleaved};
    const FormulasFor<T> formulas(job_.activation);
    // Columns past the end add nothing to the dots: their sums and their gates are zeros.
    float dots[2] = {0, 0};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Square gate;
      Square up;
      Square weighted;
      squares.load(j, gate, up);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto of = [&](int i) {
          return formulas.backward(kind, half_of<T>(gate.words[w], i), half_of<T>(up.words[w], i),
                                   sums[8 * j + 2 * w + i], rows.weights[w % 2]);
        };
        const auto low = of(0);
        const auto high = of(1);
        gate.words[w] = narrow_pair<T>(low.gate, high.gate);
        up.words[w] = narrow_pair<T>(low.up, high.up);
        weighted.words[w] = narrow_pair<T>(low.weighted, high.weighted);
        dots[w % 2] += low.weight;
        dots[w % 2] += high.weight;
      }
      squares.store(j, gate, up);
      weighted.store(own, j);
    }
    if (has_padding) zero_padding(pre, own, rows);
    fence_for_async();
    __syncwarp();
#pragma unroll 1
    for (int box = 0; box < (job_.is_gated() ? 2 : 1); ++box) {
      Target<T>::like_pre(maps_.grad_pre, job_.grad_pre, job_)
          .send(pre + box * kPanelBytes, pre_corner(job_, col, rows.first, box), rows.end);
    }
    if (job_.out.data != nullptr)
      Target<T>::out(maps_, job_).send(own, {col, rows.first, 0}, rows.end);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      dots[h] += shuffle_xor(dots[h], 1);
      dots[h] += shuffle_xor(dots[h], 2);
      const int32_t row = rows.first + lane() / 4 + 8 * h;
      if (lane() % 4 == 0 && row < rows.end) row_of<float>(job_.dots, row)[col / kPanel] = dots[h];
    }
  }

  /// Weights of NaN would otherwise reach a gradient through rows that hold no token.
  __device__ __forceinline__ static void zero_padding(SharedAddress pre, SharedAddress weighted,
                                                      const Rows& rows) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rows.tokens[i / 2] >= 0) continue;
      const int offset = (lane() / 4 + i / 2 * 8) * kRowBytes + lane() % 4 * 32 + i % 2 * 16;
      shared_at<uint4>(pre + offset) = shared_at<uint4>(pre + kPanelBytes + offset) =
          shared_at<uint4>(weighted + offset) = uint4{};
    }
  }

  const Maps& maps_;
  const GemmJob& job_;
  int group_;
  int warp_;
  Turn<kIsPacked> turn_;
  Outbox<T, kEpilogue> outbox_;
  CodeTurn code_turn_;
};

}  // namespace tokenyard::detail::cuda::sm90
