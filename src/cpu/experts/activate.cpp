// The activation on the host. A thread takes whole rows, a strip of widened columns at a time.
#include <algorithm>
#include <array>
#include <cstring>

#include "core/backend.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/pages.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

using Layout = Activation::Layout;

/// Some columns of one row, as S. That is float, with SIMD loops, or double, without.
template <class S>
class Strip {
 public:
  static constexpr int kColumns = 512;

  Strip(const ActivateJob& job, const Isa& isa) : job_(job), isa_(isa) {}

  void forward(int32_t row, int64_t first) {
    load(row, first);
    if constexpr (kIsFloat) {
      isa_.kernels->activate(job_.activation, gate_.data(), up_.data(), count_);
    } else {
      for_each_result([&](int i, auto result) { gate_[i] = result.value; });
    }
    write(gate_.data(), address_of(job_.out, row, first), count_);
  }

  /// Returns the strip's share of the weight's gradient.
  S backward(int32_t row, int64_t first, S weight) {
    load(row, first);
    S* grad = spare_.data();
    read(address_of(job_.grad, row, first), grad, count_);
    S dot = 0;
    if constexpr (kIsFloat) {
      dot = isa_.kernels->activate_backward(job_.activation, weight, gate_.data(), up_.data(), grad,
                                            count_);
    } else {
      for_each_result([&](int i, auto result) {
        dot += grad[i] * result.value;
        gate_[i] = grad[i] * weight * result.by_gate;
        up_[i] = grad[i] * weight * result.by_up;
        grad[i] = result.value * weight;
      });
    }
    write(grad, address_of(job_.out, row, first), count_);
    if (job_.activation.layout == Layout::kInterleaved) {
      for (int i = 0; i < count_; ++i) {
        pairs_[2 * i] = gate_[i];
        pairs_[2 * i + 1] = up_[i];
      }
    }
    for_each_run(first, [&](S* values, int64_t col, int count) {
      write(values, address_of(job_.grad_pre, row, col), count);
    });
    return dot;
  }

 private:
  static constexpr bool kIsFloat = std::is_same_v<S, float>;

  /// Calls visit(values, column, count) for each run of pre-activation columns behind the strip.
  template <class Visit>
  void for_each_run(int64_t first, Visit visit) {
    if (job_.activation.layout == Layout::kInterleaved)
      return visit(pairs_.data(), 2 * first, 2 * count_);
    visit(gate_.data(), first, count_);
    if (job_.activation.layout == Layout::kHalves) visit(up_.data(), job_.out.cols + first, count_);
  }

  void load(int32_t row, int64_t first) {
    count_ = static_cast<int>(lesser<int64_t>(kColumns, job_.out.cols - first));
    const auto* bias = static_cast<const char*>(job_.bias_of(row));
    for_each_run(first, [&](S* values, int64_t col, int count) {
      read(address_of(job_.pre, row, col), values, count);
      if (bias == nullptr) return;
      read(bias + col * size_of(job_.pre.dtype), spare_.data(), count);
      for (int i = 0; i < count; ++i) values[i] += spare_[i];
    });
    if (job_.activation.layout != Layout::kInterleaved) return;
    for (int i = 0; i < count_; ++i) {
      gate_[i] = pairs_[2 * i];
      up_[i] = pairs_[2 * i + 1];
    }
  }

  template <class Visit>
  void for_each_result(Visit visit) const {
    const Formulas<ScalarMath<S>> formulas(job_.activation);
    formulas.visit_kind([&](auto kind) {
      for (int i = 0; i < count_; ++i) visit(i, formulas.apply(kind, gate_[i], up_[i]));
    });
  }

  void read(const void* in, S* out, int count) const {
    if constexpr (kIsFloat) {
      isa_.rows(job_.pre.dtype).to_floats(in, out, count);
    } else {
      std::memcpy(out, in, count * sizeof(S));
    }
  }

  void write(const S* in, void* out, int count) const {
    if constexpr (kIsFloat) {
      isa_.rows(job_.pre.dtype).from_floats(in, out, count);
    } else {
      std::memcpy(out, in, count * sizeof(S));
    }
  }

  const ActivateJob& job_;
  const Isa& isa_;
  int count_ = 0;
  std::array<S, kColumns> gate_{};
  std::array<S, kColumns> up_{};
  std::array<S, 2 * kColumns> pairs_{};
  std::array<S, 2 * kColumns> spare_{};
};

void zero_row(const Matrix& matrix, int64_t row) {
  std::memset(address_of(matrix, row), 0, matrix.cols * size_of(matrix.dtype));
}

/// Calls visit(strip, row, slot) for each row, with slot -1 for padding.
template <class Visit>
void for_each_row(const Cpu& device, const ActivateJob& job, Visit visit) {
  const Isa& chosen = isa();
  map_pages(device, job.out);
  for_ranges(device, job.out.rows, 4 * job.pre.cols, [&](int64_t begin, int64_t end) {
    const auto run = [&](auto strip) {
      for (auto row = static_cast<int32_t>(begin); row < end; ++row)
        visit(strip, row, job.slot(row));
    };
    job.pre.dtype == DType::kFloat64 ? run(Strip<double>(job, chosen))
                                     : run(Strip<float>(job, chosen));
  });
}

}  // namespace
}  // namespace cpu

void backend::activate(const Cpu& device, const ActivateJob& job) {
  cpu::for_each_row(device, job, [&]<class S>(cpu::Strip<S>& strip, int32_t row, int32_t slot) {
    if (slot < 0) return cpu::zero_row(job.out, row);
    for (int64_t first = 0; first < job.out.cols; first += strip.kColumns)
      strip.forward(row, first);
  });
}

void backend::activate_backward(const Cpu& device, const ActivateJob& job) {
  const int32_t k = job.routes.k;
  for (int64_t token = 0; k > 0 && token < job.routes.num_tokens; ++token)
    cpu::zero_row(job.grad_weights, token);
  cpu::map_pages(device, job.grad_pre);
  cpu::for_each_row(device, job, [&]<class S>(cpu::Strip<S>& strip, int32_t row, int32_t slot) {
    if (slot < 0) {
      cpu::zero_row(job.out, row);
      return cpu::zero_row(job.grad_pre, row);
    }
    const auto weight = cpu::float_at<S>(job.weights, slot / k, slot % k);
    double dot = 0;
    for (int64_t first = 0; first < job.out.cols; first += strip.kColumns)
      dot += strip.backward(row, first, weight);
    cpu::set_float(job.grad_weights, slot / k, slot % k, dot);
  });
}

void backend::zero_empty_experts(const Cpu& device, const int32_t* offsets,
                                 const Matrix& per_expert) {
  cpu::for_each(device, per_expert.rows, per_expert.cols, [&](int64_t expert) {
    if (offsets[expert] == offsets[expert + 1]) cpu::zero_row(per_expert, expert);
  });
}

}  // namespace tokenyard::detail
