// A consumer warp finishes its 16 rows of a tile in its registers.
#pragma once

#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/sm90/dense/fp8.cuh"
#include "cuda/gemm/sm90/dense/store_buffer.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

template <class T, Epilogue kEpilogue, bool kIsFp8>
class WarpEpilogue {
 public:
  __device__ WarpEpilogue(const Maps& maps, const GemmJob& job, int warpgroup, int warp)
      : stores(maps, job, warpgroup, warp),
        maps_(maps),
        job_(job),
        warpgroup_(warpgroup),
        warp_(warp) {}

  StoreBuffer<T, kEpilogue, kIsFp8> stores;

  /// These are the warp's rows, and what a lane needs to know of its own two.
  struct Rows {
    int32_t first;
    int32_t end;
    float weights[2] = {1, 1};
    int32_t tokens[2] = {0, 0};
  };

  [[nodiscard]] __device__ __forceinline__ Rows look_up_rows(const GemmTile& tile) const {
    Rows rows{tile.begin + warpgroup_ * kBox + warp_ * kSubtileRows, tile.end};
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

  /// The backward epilogue takes the pre-activation from the ring, and so advances `state`.
  __device__ __forceinline__ void run(State& state, Accumulators& accumulators,
                                      const GemmTile& tile, const Rows& rows) {
    if constexpr (kEpilogue == Epilogue::kLinear || kEpilogue == Epilogue::kActivate) {
      if (job_.linear.bias.data != nullptr) add_bias(accumulators, tile);
    }
    if constexpr (kEpilogue == Epilogue::kLinear) {
      stores.hold(tile, rows.first,
                  [&](int i) { return accumulators[i] * rows.weights[i / 2 % 2]; });
    } else if constexpr (kEpilogue == Epilogue::kActivate) {
      activate(accumulators, tile, rows);
    } else if constexpr (kEpilogue == Epilogue::kActivateBackward) {
      const FormulasFor<T> formulas(job_.activation);
      formulas.visit_kind([&](auto kind) { differentiate(kind, state, accumulators, tile, rows); });
    } else {
      stores.hold(tile, tile.row + warpgroup_ * kBox, [&](int i) { return accumulators[i]; });
    }
  }

 private:
  using Layout = Activation::Layout;

  __device__ __forceinline__ void add_bias(Accumulators& accumulators, const GemmTile& tile) const {
    const GatedTile outputs = job_.outputs_of(tile.col, kTileN);
    const auto count = static_cast<int32_t>(job_.linear.bias.cols);
    const T* bias = row_of<T>(job_.linear.bias, tile.expert);
#pragma unroll
    for (int j = 0; j < kTileN / 8; ++j) {
      const int32_t output = outputs.output(8 * j) + lane() % 4 * 2;
      const auto pair = output < count ? *reinterpret_cast<const uint32_t*>(bias + output) : 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) accumulators[4 * j + i] += half_of<T>(pair, i % 2);
    }
  }

  __device__ __forceinline__ void activate(Accumulators& accumulators, const GemmTile& tile,
                                           const Rows& rows) {
    const Layout layout = job_.activation.layout;
    const FormulasFor<T> formulas(job_.activation);
    if (layout == Layout::kHalves && formulas.is_swiglu()) return swiglu(accumulators, tile, rows);
    RoundedBlock<T> block{};
    // A pass makes one box. Its accumulators are picked out first, so that the formulas stand once.
#pragma unroll 1
    for (int p = 0; p < (job_.is_gated() ? 2 : 4); ++p) {
      Subtile result;
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        float gates[kPerBox / 2];
        float ups[kPerBox / 2];
        pick(accumulators, (layout == Layout::kInterleaved ? 8 : 0) + 2 * p + half, gates, ups);
#pragma unroll
        for (int j = 0; j < 2; ++j) result.fragments[j] = result.fragments[2 + j];
        formulas.visit_kind([&](auto kind) {
#pragma unroll
          for (int w = 0; w < 8; ++w) {
            result.fragments[2 + w / 4].words[w % 4] =
                narrow_pair<T>(formulas.forward(kind, gates[2 * w], ups[2 * w]),
                               formulas.forward(kind, gates[2 * w + 1], ups[2 * w + 1]));
          }
        });
      }
      if (layout == Layout::kInterleaved) sort_columns(result);
      send_activation(result, block, tile.col, p, rows);
    }
    if (job_.pre.data != nullptr)
      stores.hold(tile, rows.first, [&](int i) { return accumulators[i]; });
  }

  /// Nearly every model takes this way, which has no loop and picks nothing out.
  __device__ __forceinline__ void swiglu(const Accumulators& accumulators, const GemmTile& tile,
                                         const Rows& rows) {
    const FormulasFor<T> formulas(job_.activation);
    const auto value = [&](int i) {
      return formulas.forward(typename FormulasFor<T>::Swiglu{}, accumulators[i],
                              accumulators[2 * kPerBox + i]);
    };
    if (!kIsFp8 && job_.pre.data == nullptr)
      return stores.template hold<2>(tile, rows.first, value);
    RoundedBlock<T> block{};
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Subtile result = Subtile::rounded<T>([&](int i) { return value(kPerBox * p + i); });
      send_activation(result, block, tile.col, p, rows);
    }
    if (!kIsFp8 || job_.pre.data != nullptr)
      stores.hold(tile, rows.first, [&](int i) { return accumulators[i]; });
  }

  /// This sends the p-th subtile of a tile. An FP8 product gathers each two of them in `block`.
  __device__ __forceinline__ void send_activation(const Subtile& subtile, RoundedBlock<T>& block,
                                                  int32_t first_col, int p, const Rows& rows) {
    if (!kIsFp8 || job_.out.data != nullptr) {
      stores.send(Target<T>::out(maps_, job_), {first_col + p * kBox, rows.first, 0}, rows.end,
                  [&](SharedAddress to) { subtile.store(to); });
    }
    if constexpr (kIsFp8) {
      block.subtiles[0] = block.subtiles[1], block.subtiles[1] = subtile;
      const int32_t col = first_col + (p - 1) * kBox;
      if (p % 2 == 0 || col >= job_.width()) return;
      const auto& [codes, scales] = job_.rounded_out;
      block.find_scales(job_.width() - col);
      stores.send({maps_.rounded_out, codes, job_.width() / 2}, {col / 2, rows.first, 0}, rows.end,
                  [&](SharedAddress to) { block.store(to); });
      const int32_t row = rows.first + lane() / 4 + lane() % 4 * 8;
      if (lane() % 4 < 2 && row < rows.end)
        row_of<float>(scales, row)[col / kRoundedBlock] =
            lane() % 4 == 0 ? block.scales[0] : block.scales[1];
    }
  }

  /// Runs 0 to 7 are 32 columns each, with any ups 128 further on. Runs 8 to 11 are interleaved: a
  /// pair of gates then has the columns lane % 4 and four more, of each eight.
  __device__ __forceinline__ static void pick(const Accumulators& accumulators, int run,
                                              float (&gates)[16], float (&ups)[16]) {
    visit_index<12>(run, [&](auto index) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int pair = (index - 8) * 32 + i / 4 * 8 + i % 2 * 4 + i / 2 % 2 * 2;
        gates[i] = opaque(accumulators[index < 8 ? 16 * index + i : pair]);
        ups[i] = opaque(accumulators[index < 8 ? (16 * index + 64 + i) % 128 : pair + 1]);
      }
    });
  }

  __device__ __forceinline__ static void sort_columns(Subtile& subtile) {
    const int source = lane() / 4 * 4 + lane() % 2 * 2;
    const uint32_t halves = lane() % 4 < 2 ? 0x5410 : 0x7632;
#pragma unroll
    for (int w = 0; w < 16; ++w) {
      uint32_t& word = subtile.fragments[w / 4].words[w % 4];
      word = permute_bytes(shuffle(word, source), shuffle(word, source + 1), halves);
    }
  }

  /// Each box of the pre-activation arrives in a stage. Its gradient is written over it, the
  /// weighted activation takes A's place, and the stage is released once they have left.
  template <class Kind>
  __device__ __forceinline__ void differentiate(Kind kind, State& state, Accumulators& accumulators,
                                                const GemmTile& tile, const Rows& rows) {
    const bool has_padding = ballot(rows.tokens[0] < 0 || rows.tokens[1] < 0) != 0;
    // Two passes of two boxes are the balance between moving registers and the size of the code.
#pragma unroll 1
    for (int first = 0; first < 4; first += 2) {
#pragma unroll
      for (int p = 0; p < 2; ++p, state.advance()) {
        const int32_t col = tile.col + (first + p) * kBox;
        state.await_full();
        if (col < job_.width() && rows.first < rows.end)
          differentiate_box(kind, state, accumulators + p * kPerBox, col, rows, has_padding);
        commit_stores();
        await_store_reads<1>();
        __syncwarp();
        if (first + p > 0) state.previous().template release<true>();
      }
#pragma unroll
      for (int i = 0; i < 2 * kPerBox; ++i) accumulators[i] = accumulators[2 * kPerBox + i];
    }
    await_store_reads<0>();
    __syncwarp();
    state.previous().template release<true>();
  }

  template <class Kind>
  __device__ __forceinline__ void differentiate_box(Kind kind, State& state,
                                                    const float* accumulators, int32_t col,
                                                    const Rows& rows, bool has_padding) {
    const SharedAddress pre = b_of(state) + 2 * warpgroup_ * kBoxBytes + warp_ * kSubtileBytes;
    const SharedAddress own = a_of(state) + warpgroup_ * kBoxBytes + warp_ * kSubtileBytes;
    const PreFragments fragments{pre, job_.activation.layout == Layout::kInterleaved};
    const FormulasFor<T> formulas(job_.activation);
    // Columns past the end add nothing to the dots: their accumulators and their gates are zeros.
    float dots[2][2] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Fragment gate;
      Fragment up;
      Fragment weighted;
      fragments.load(j, gate, up);
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        const auto of = [&](int i) {
          return formulas.backward(kind, half_of<T>(gate.words[w], i), half_of<T>(up.words[w], i),
                                   accumulators[8 * j + 2 * w + i], rows.weights[w % 2]);
        };
        const auto low = of(0);
        const auto high = of(1);
        gate.words[w] = narrow_pair<T>(low.gate, high.gate);
        up.words[w] = narrow_pair<T>(low.up, high.up);
        weighted.words[w] = narrow_pair<T>(low.weighted, high.weighted);
        dots[w % 2][j / 2] += low.weight;
        dots[w % 2][j / 2] += high.weight;
      }
      fragments.store(j, gate, up);
      weighted.store(own, j);
    }
    if (has_padding) zero_padding(pre, own, rows);
    fence_async_proxy();
    __syncwarp();
#pragma unroll 1
    for (int box = 0; box < (job_.is_gated() ? 2 : 1); ++box) {
      Target<T>::like_pre(maps_.grad_pre, job_.grad_pre, job_)
          .send(pre + box * kBoxBytes, pre_box(job_, col, rows.first, box), rows.end);
    }
    if (job_.out.data != nullptr)
      Target<T>::out(maps_, job_).send(own, {col, rows.first, 0}, rows.end);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      // Four lanes share a row. The even ones add up its first dot, and the odd ones its second.
      swap_across(1, dots[h][0], dots[h][1]);
      float dot = dots[h][0] + dots[h][1];
      dot += shuffle_xor(dot, 2);
      const int32_t row = rows.first + lane() / 4 + 8 * h;
      const int32_t place = col / kDotColumns + lane() % 2;
      if (lane() % 4 < 2 && row < rows.end && place < job_.dots.cols)
        row_of<float>(job_.dots, row)[place] = dot;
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
      shared_at<uint4>(pre + offset) = shared_at<uint4>(pre + kBoxBytes + offset) =
          shared_at<uint4>(weighted + offset) = uint4{};
    }
  }

  const Maps& maps_;
  const GemmJob& job_;
  int warpgroup_;
  int warp_;
};

}  // namespace tokenyard::detail::cuda::sm90::dense
