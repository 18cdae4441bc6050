// A consumer warp finishes its 32 outputs for all of a tile's tokens, a step of tokens at a time.
#pragma once

#include "cuda/gemm/quick_math.cuh"
#include "cuda/gemm/sm90/packed/layout.cuh"

namespace tokenyard::detail::cuda::sm90::packed {

template <class C>
class WarpEpilogue {
 public:
  /// This starts to load the routing weights and biases, which arrive during the main loop.
  __device__ __forceinline__ WarpEpilogue(const Launch& launch, const GemmTile& tile, int warp)
      : job_(launch.job), outputs_(launch.outputs), tile_(tile), warp_(warp) {
    const GemmJob& job = job_;
#pragma unroll
    for (int i = 0; i < kTileRows / kWarp && !C::kIsAdjoint; ++i)
      weights_[i] = job.weight<float>(clamped(i * kWarp + lane()));
#pragma unroll
    for (int i = 0; i < 4 && !C::kIsAdjoint && job.linear.bias.data != nullptr; ++i)
      biases_[i] = row_of<uint16_t>(job.linear.bias,
                                    tile.expert)[lesser(output(i), job.linear.packed.rows - 1)];
    if constexpr (kHasRowScales) {
      const Packed& packed = job.linear.packed;
      const float* own = packed.row_scales_of(tile.expert);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        row_scales_[i] = own != nullptr ? own[lesser(output(i), packed.rows - 1)] : 1;
    }
  }

  /// This must come before a LoRA's products are added.
  __device__ __forceinline__ void apply_row_scales(Accumulators& accumulators) const {
    if constexpr (kHasRowScales) {
#pragma unroll
      for (int n = 0; n < kTileRows; ++n)
        scale_in_place(accumulator(accumulators, n % 4, n / 4),
                       row_scales_[n % 4] * (1 << kDeferredShift));
      wgmma_wait(accumulators);
    }
  }

  /// `steps_stored` counts through all of a warp's tiles.
  __device__ __forceinline__ void run(Accumulators& accumulators, uint32_t& steps_stored) const {
    if (!C::kIsAdjoint && job_.linear.bias.data != nullptr) {
#pragma unroll
      for (int n = 0; n < kTileRows; ++n)
        accumulator(accumulators, n % 4, n / 4) += half_of<T>(biases_[n % 4], 0);
    }
    if (C::kIsFp8 || job_.epilogue == Epilogue::kLinear) return scale(accumulators);
    FormulasFor<T>(job_.activation).visit_kind([&](auto kind) {
      if constexpr (C::kIsAdjoint) {
        differentiate(kind, accumulators);
      } else {
        activate(kind, accumulators, steps_stored);
      }
    });
  }

 private:
  using T = typename C::T;
  using Layout = Activation::Layout;
  static constexpr bool kHasRowScales = !C::kIsAdjoint && C::Format::kInfo.has_row_scales;
  static constexpr int kSteps = kTileRows / kTokenStep;

  /// A lane has four tokens of each step, and four outputs of each.
  struct Step {
    float values[4][4];
  };

  /// A quad's outputs are two pairs of neighbours, each with values of type Pair.
  template <class Pair>
  struct alignas(2 * sizeof(Pair)) TwoPairs {
    Pair pairs[2];

    __device__ __forceinline__ static TwoPairs load(const T* at) {
      if (C::kSecondPair == 2) return *reinterpret_cast<const TwoPairs*>(at);
      const auto* own = reinterpret_cast<const Pair*>(at);
      return {{own[0], own[C::kSecondPair / 2]}};
    }

    __device__ __forceinline__ void store(T* at) const {
      if (C::kSecondPair == 2) {
        *reinterpret_cast<TwoPairs*>(at) = *this;
      } else {
        reinterpret_cast<Pair*>(at)[0] = pairs[0];
        reinterpret_cast<Pair*>(at)[C::kSecondPair / 2] = pairs[1];
      }
    }
  };
  using Values = TwoPairs<uint32_t>;

  [[nodiscard]] __device__ int count() const { return tile_.end - tile_.begin; }
  [[nodiscard]] __device__ int32_t clamped(int token) const {
    return lesser(tile_.begin + token, tile_.end - 1);
  }
  [[nodiscard]] __device__ int32_t output(int i) const {
    return outputs_.at(tile_, warp_ * 8 + lane() / 4, i);
  }

  /// The formulas' code stands once, so a step's accumulators are first copied out.
  template <bool kIsLoop = true>
  [[nodiscard]] __device__ __forceinline__ Step pick(Accumulators& accumulators, int step) const {
    Step own;
    visit_index<kSteps>(step, [&](auto index) {
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        const float value = accumulator(accumulators, n % 4, 4 * index + n / 4);
        own.values[n / 4][n % 4] = kIsLoop ? opaque(value) : value;
      }
    });
    return own;
  }

  __device__ __forceinline__ void scale(Accumulators& accumulators) const {
    const int32_t col = tile_.col + C::first_output(warp_);
    const int live = col < job_.width() ? count() : 0;
    const auto stride = static_cast<int32_t>(job_.out.stride * sizeof(T));
    const T* out = row_of<T>(job_.out, tile_.begin + token_of(0)) + col;
#pragma unroll
    for (int j = 0; j < kTileRows / 4; ++j) {
      if (j % 4 == 0 && j * 4 >= count()) break;
      const float weight =
          C::kIsAdjoint ? job_.scale
                        : shuffle(job_.is_weighted ? weights_[j / 8] : job_.scale, token_of(j % 8));
      const auto value = [&](int i) { return accumulator(accumulators, i, j) * weight; };
      const Values rounded{
          {narrow_pair<T>(value(0), value(1)), narrow_pair<T>(value(2), value(3))}};
      if (token_of(j) < live)
        rounded.store(const_cast<T*>(rows_on(out, j / 2 * 8 + j % 2, stride)));
    }
  }

  /// Two neighbouring warps have a run of the activation. They pass it through shared memory, so
  /// that it leaves in whole sectors in any order of K. A step is stored while the next is made.
  template <class Kind>
  __device__ __forceinline__ void activate(Kind kind, Accumulators& accumulators,
                                           uint32_t& steps_stored) const {
    // Nearly every model has SwiGLU, whose loop is worth unrolling.
    constexpr bool kIsSwiglu = std::is_same_v<Kind, typename FormulasFor<T>::Swiglu>;
    const FormulasFor<T> formulas(job_.activation);
    const int own_col = warp_ % 2 * 16 + lane() / 4 * 2;
    const int places[] = {job_.out_order.place(own_col), job_.out_order.place(own_col + 1)};
    const int stored_token = warp_ % 2 * 8 + lane() / 4;
    const int32_t stored_col = tile_.col + warp_ / 2 * kRun + lane() % 4 * 8;
    T* const out = row_of<T>(job_.out, tile_.begin + stored_token) + stored_col;
    uint4 held = {};
    T* held_for = nullptr;
#pragma unroll(kIsSwiglu ? kSteps : 1)
    for (int step = 0; step < kSteps; ++step) {
      if (step * kTokenStep >= count()) break;
      Step own = pick<!kIsSwiglu>(accumulators, step);
      if (job_.pre.data != nullptr) save_pre(own, step);
      // Without gates, the quad's last two outputs are columns of the tile's second half.
#pragma unroll 1
      for (int half = 0; half < (kIsSwiglu || job_.is_gated() ? 1 : 2); ++half) {
        ActivationBuffer& buffer =
            shared_memory<typename C::Shared>()->activations[warp_ / 2][steps_stored++ % 2];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float(&values)[4] = own.values[j];
          const uint32_t pair = narrow_pair<T>(formulas.forward(kind, values[0], values[2]),
                                               formulas.forward(kind, values[1], values[3]));
          buffer.values[token_of(j)][places[0]] = static_cast<uint16_t>(pair);
          buffer.values[token_of(j)][places[1]] = static_cast<uint16_t>(pair >> 16);
          values[0] = values[2], values[1] = values[3];
        }
        if (held_for != nullptr) *reinterpret_cast<uint4*>(held_for) = held;
        sync_threads(2 + warp_ / 2, 2 * kWarp);
        held = *reinterpret_cast<const uint4*>(&buffer.values[stored_token][lane() % 4 * 8]);
        const int32_t across = half * kTileOutputs / 2;
        const bool is_live =
            step * kTokenStep + stored_token < count() && stored_col + across < job_.width();
        held_for = is_live ? out + step * kTokenStep * job_.out.stride + across : nullptr;
      }
    }
    if (held_for != nullptr) *reinterpret_cast<uint4*>(held_for) = held;
  }

  __device__ __forceinline__ void save_pre(const Step& own, int step) const {
    if (tile_.col + warp_ * 16 + lane() / 4 * 2 >= job_.width()) return;
    const int32_t first = output(0);
    const int32_t second = output(2);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int32_t row = tile_.begin + step * kTokenStep + token_of(j);
      if (row >= tile_.end) continue;
      T* pre = row_of<T>(job_.pre, row);
      const auto pair = [&](int a, int b) {
        return narrow_pair<T>(own.values[j][a], own.values[j][b]);
      };
      if (job_.activation.layout == Layout::kInterleaved) {
        Values{{pair(0, 2), pair(1, 3)}}.store(pre + first);
      } else {
        *reinterpret_cast<uint32_t*>(pre + first) = pair(0, 1);
        if (second < job_.linear.packed.rows)
          *reinterpret_cast<uint32_t*>(pre + second) = pair(2, 3);
      }
    }
  }

  /// This is a token's pre-activation behind the quad's outputs, as it is stored.
  struct Pre {
    Values runs[2] = {};

    /// This moves between the stored order and that of gates and then ups, either way.
    [[nodiscard]] __device__ __forceinline__ Pre sorted(Layout layout) const {
      Pre result = *this;
#pragma unroll
      for (int p = 0; p < 2 && layout == Layout::kInterleaved; ++p) {
        result.runs[0].pairs[p] = permute_bytes(runs[0].pairs[p], runs[1].pairs[p], 0x5410);
        result.runs[1].pairs[p] = permute_bytes(runs[0].pairs[p], runs[1].pairs[p], 0x7632);
      }
      return result;
    }

    __device__ __forceinline__ void load(const T* row, const GatedTile& columns) {
      if (columns.layout == Layout::kInterleaved) {
        const auto [pairs] = TwoPairs<uint2>::load(row + columns.output(0));
        runs[0] = {{pairs[0].x, pairs[1].x}}, runs[1] = {{pairs[0].y, pairs[1].y}};
      } else {
        runs[0] = Values::load(row + columns.output(0));
        if (columns.layout == Layout::kHalves)
          runs[1] = Values::load(row + columns.output(columns.size));
      }
    }

    __device__ __forceinline__ void store(T* row, const GatedTile& columns) const {
      if (columns.layout == Layout::kInterleaved) {
        TwoPairs<uint2>{
            {{runs[0].pairs[0], runs[1].pairs[0]}, {runs[0].pairs[1], runs[1].pairs[1]}}}
            .store(row + columns.output(0));
      } else {
        runs[0].store(row + columns.output(0));
        if (columns.layout == Layout::kHalves) runs[1].store(row + columns.output(columns.size));
      }
    }
  };

  /// A step's pre-activation is loaded while the step before is finished.
  template <class Kind>
  __device__ __forceinline__ void differentiate(Kind kind, Accumulators& accumulators) const {
    if (tile_.col + warp_ * kRun >= job_.width()) return;
    const FormulasFor<T> formulas(job_.activation);
    const Layout layout = job_.activation.layout;
    const GatedTile columns{layout, job_.width(), tile_.col + C::first_output(warp_), 4};
    Pre later[4];
    int32_t later_source;
    float later_weight;
    const auto load = [&](int step) {
#pragma unroll
      for (int j = 0; j < 4; ++j)
        later[j].load(row_of<T>(job_.pre, clamped(step * kTokenStep + token_of(j))), columns);
      const int32_t row = clamped(step * kTokenStep + lane() % kTokenStep);
      later_source = job_.source(row), later_weight = job_.weight<float>(row);
    };
    load(0);
#pragma unroll 1
    for (int step = 0; step * kTokenStep < count(); ++step) {
      const Step own = pick(accumulators, step);
      const uint32_t padding = ballot(later_source < 0);
      const float weights = later_weight;
      Pre pres[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) pres[j] = later[j].sorted(layout);
      load(step + 1);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float weight = shuffle(weights, token_of(j));
        auto& [gates, ups] = pres[j].runs;
        Values weighted;
        float dot = 0;
#pragma unroll
        for (int p = 0; p < 2; ++p) {
          const auto of = [&](int i) {
            return formulas.backward(kind, half_of<T>(gates.pairs[p], i),
                                     half_of<T>(ups.pairs[p], i), own.values[j][2 * p + i], weight);
          };
          const auto low = of(0);
          const auto high = of(1);
          gates.pairs[p] = narrow_pair<T>(low.gate, high.gate);
          ups.pairs[p] = narrow_pair<T>(low.up, high.up);
          weighted.pairs[p] = narrow_pair<T>(low.weighted, high.weighted);
          dot += low.weight + high.weight;
        }
        if ((padding >> token_of(j) & 1) != 0) gates = ups = weighted = {};
#pragma unroll
        for (int mask = 4; mask < kWarp; mask *= 2) dot += shuffle_xor(dot, mask);
        const int32_t row = tile_.begin + step * kTokenStep + token_of(j);
        if (row >= tile_.end) continue;
        pres[j].sorted(layout).store(row_of<T>(job_.grad_pre, row), columns);
        if (job_.out.data != nullptr) weighted.store(row_of<T>(job_.out, row) + columns.first);
        if (lane() < 4) row_of<float>(job_.dots, row)[tile_.col / kDotColumns + warp_] = dot;
      }
    }
  }

  const GemmJob& job_;
  const QuadOutputs& outputs_;
  const GemmTile& tile_;
  int warp_;
  float weights_[kTileRows / kWarp] = {};
  uint32_t biases_[4] = {};
  float row_scales_[4] = {};
};

}  // namespace tokenyard::detail::cuda::sm90::packed
