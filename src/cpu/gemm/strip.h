#pragma once

#include <array>
#include <cstring>

#include "core/gemm/gates.h"
#include "core/gemm/scalar_math.h"
#include "cpu/runtime/isa.h"

namespace tokenyard::detail::cpu {

/// This moves values between a dtype and S. That is float, with SIMD loops, or double, without.
/// Arrays of float need room for whole vectors.
template <class S>
struct Converter {
  const Isa& isa;
  DType dtype;

  void read(const void* in, S* out, int64_t count) const {
    if constexpr (std::is_same_v<S, float>) {
      isa.rows(dtype).to_floats(in, out, count);
    } else {
      std::memcpy(out, in, count * sizeof(S));
    }
  }

  void write(const S* in, void* out, int64_t count) const {
    if constexpr (std::is_same_v<S, float>) {
      isa.rows(dtype).from_floats(in, out, count);
    } else {
      std::memcpy(out, in, count * sizeof(S));
    }
  }
};

/// A Strip is some columns of one row of the activation.
template <class S>
class Strip {
 public:
  static constexpr int kColumns = 384;

  std::array<S, kColumns> gate{};
  std::array<S, kColumns> up{};
  std::array<S, kColumns> grad{};

  /// `width` is the whole activation's.
  Strip(const Activation& activation, int64_t width, Converter<S> converter)
      : activation_(activation), width_(width), converter_(converter) {}

  void select(int64_t first, int64_t most) {
    first_ = first;
    count_ = static_cast<int>(lesser(most, width_ - first));
  }

  [[nodiscard]] int count() const { return count_; }

  /// This fills `gate` and `up` from a row of the pre-activation.
  void load(const ConstMatrix& pre, int64_t row) {
    for_each_run([&](S* values, int64_t col, int count) {
      converter_.read(address_of(pre, row, col), values, count);
    });
    for (int i = 0; is_interleaved() && i < count_; ++i) {
      gate[i] = pairs_[2 * i];
      up[i] = pairs_[2 * i + 1];
    }
  }

  void store(const Matrix& pre, int64_t row) {
    for (int i = 0; is_interleaved() && i < count_; ++i) {
      pairs_[2 * i] = gate[i];
      pairs_[2 * i + 1] = up[i];
    }
    for_each_run([&](S* values, int64_t col, int count) {
      converter_.write(values, address_of(pre, row, col), count);
    });
  }

  /// This overwrites `gate` with the activation.
  void activate() {
    if constexpr (std::is_same_v<S, float>) {
      converter_.isa.kernels->activate(activation_, gate.data(), up.data(), count_);
    } else {
      const Formulas<ScalarMath<S>> formulas(activation_);
      formulas.visit_kind([&](auto kind) {
        for (int i = 0; i < count_; ++i) gate[i] = formulas.forward(kind, gate[i], up[i]);
      });
    }
  }

  /// This overwrites `gate` and `up` with their gradients, and `grad` with the weighted activation,
  /// in up to `most` columns from the strip's `first`. It returns their share of the weight's
  /// gradient. Both numbers are whole vectors.
  S differentiate(S weight, int first = 0, int most = kColumns) {
    const int count = lesser(most, count_ - first);
    if constexpr (std::is_same_v<S, float>) {
      return converter_.isa.kernels->activate_backward(activation_, weight, &gate[first],
                                                       &up[first], &grad[first], count);
    } else {
      const Formulas<ScalarMath<S>> formulas(activation_);
      S dot = 0;
      formulas.visit_kind([&](auto kind) {
        for (int i = first; i < first + count; ++i) {
          const auto gradients = formulas.backward(kind, gate[i], up[i], grad[i], weight);
          gate[i] = gradients.gate;
          up[i] = gradients.up;
          grad[i] = gradients.weighted;
          dot += gradients.weight;
        }
      });
      return dot;
    }
  }

  void clear() { gate = up = grad = {}; }

 private:
  [[nodiscard]] bool is_interleaved() const {
    return activation_.layout == Activation::Layout::kInterleaved;
  }

  /// This calls visit(values, column, count) for each run of pre-activation columns behind the
  /// strip.
  template <class Visit>
  void for_each_run(Visit visit) {
    const GatedTile tile{activation_.layout, static_cast<int32_t>(width_),
                         static_cast<int32_t>(first_), count_};
    if (is_interleaved()) return visit(pairs_.data(), tile.output(0), 2 * count_);
    visit(gate.data(), tile.output(0), count_);
    if (tile.run_length(1) > 0) visit(up.data(), tile.output(count_), count_);
  }

  const Activation& activation_;
  int64_t width_;
  Converter<S> converter_;
  int64_t first_ = 0;
  int count_ = 0;
  std::array<S, 2 * kColumns> pairs_{};
};

/// This calls visit(converter), whose type says in what `dtype` is summed. Call it outside the
/// threads.
template <class Visit>
void visit_converter(DType dtype, Visit visit) {
  dtype == DType::kFloat64 ? visit(Converter<double>{isa(), dtype})
                           : visit(Converter<float>{isa(), dtype});
}

}  // namespace tokenyard::detail::cpu
