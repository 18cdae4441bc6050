// These are the router's losses on the host. A thread takes whole tokens, and one adds them up.
#include <algorithm>
#include <cstring>

#include "core/backend.h"
#include "core/route/token_losses.h"
#include "cpu/route/per_expert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// One thread works on tokens with this. S is float, with SIMD loops, or double, without.
template <class S>
class Worker {
 public:
  Worker(const RoutedTokens& tokens, const auto* demand, const Isa& isa)
      : tokens_(tokens), isa_(isa), count_(static_cast<int>(tokens.logits.cols)) {
    std::fill_n(std::copy_n(demand, count_, demand_.begin()), simd::kMostLanes, 0);
  }

  Losses<S> terms(int64_t token) {
    if (!tokens_.is_real(token)) return {};
    if constexpr (std::is_same_v<S, float>) {
      return isa_.kernels->loss_terms(read(token));
    } else {
      return losses_of(token).terms();
    }
  }

  void differentiate(int64_t token, Losses<S> grads, const Matrix& out) {
    if (!tokens_.is_real(token)) {
      std::memset(address_of(out, token), 0, count_ * size_of(out.dtype));
    } else if constexpr (std::is_same_v<S, float>) {
      isa_.kernels->loss_gradient(read(token), grads, logits_.data());
      isa_.rows(out.dtype).from_floats(logits_.data(), address_of(out, token), count_);
    } else {
      losses_of(token).differentiate(grads,
                                     [&](int e, S grad) { row_of<S>(out, token)[e] = grad; });
    }
  }

 private:
  struct ScalarToken : ScalarMath<S> {
    const S* logits;
    const S* demands;
    int count;

    static S sum(S x) { return x; }
    static S max(S x) { return x; }
    void for_each(auto visit) const {
      for (int expert = 0; expert < count; ++expert) visit(expert);
    }
    [[nodiscard]] S logit(int expert) const { return logits[expert]; }
    [[nodiscard]] S demand(int expert) const { return demands[expert]; }
  };

  [[nodiscard]] TokenLosses<ScalarToken> losses_of(int64_t token) const {
    return {{{}, row_of<S>(tokens_.logits, token), demand_.data(), count_}, tokens_.score};
  }

  simd::LossArgs read(int64_t token) {
    read_row(isa_, tokens_.logits, token, logits_);
    std::fill_n(logits_.begin() + count_, simd::kMostLanes, -INFINITY);
    return {tokens_.score, logits_.data(), demand_.data(), count_};
  }

  const RoutedTokens& tokens_;
  const Isa& isa_;
  int count_;
  PerExpert<S> demand_;
  PerExpert<float> logits_;
};

/// This calls body(worker, token) for each token.
template <class S>
void for_tokens(const Cpu& device, const RoutedTokens& tokens, const auto* demand, auto body) {
  const Isa& chosen = isa();
  for_ranges(device, tokens.logits.rows, token_cost(tokens.logits),
             [&](int64_t begin, int64_t end) {
               Worker<S> worker(tokens, demand, chosen);
               for (int64_t token = begin; token < end; ++token) body(worker, token);
             });
}

template <class S>
void forward(const Cpu& device, const RouterLossesJob& job) {
  for_tokens<S>(device, job.tokens, job.demand,
                [&](Worker<S>& worker, int64_t token) { job.keep(token, worker.terms(token)); });
  job.finish<S>(job.totals<S>(0, 1), 0, 1);
}

template <class S>
void backward(const Cpu& device, const RouterLossesBackwardJob& job) {
  for_tokens<S>(device, job.tokens, job.scaled_demand<S>(), [&](Worker<S>& worker, int64_t token) {
    worker.differentiate(token, job.grads_of_terms<S>(), job.grad_logits);
  });
}

}  // namespace
}  // namespace cpu

void backend::router_losses(const Cpu& device, const RouterLossesJob& job) {
  visit_float(job.tokens.logits.dtype, [&]<class T>(T) { cpu::forward<Sum<T>>(device, job); });
}

void backend::router_losses_backward(const Cpu& device, const RouterLossesBackwardJob& job) {
  visit_float(job.tokens.logits.dtype, [&]<class T>(T) { cpu::backward<Sum<T>>(device, job); });
}

}  // namespace tokenyard::detail
