// This routes on the host. A thread takes whole tokens.
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "core/backend.h"
#include "core/route/ids.h"
#include "cpu/route/per_expert.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// This is one thread's working memory for a token's logits and scores.
struct Scorer {
  const Isa& isa;
  PerExpert<float> logits;
  PerExpert<float> scores;

  explicit Scorer(const Isa& chosen) : isa(chosen) {}

  void score(Score kind, int count) {
    isa.kernels->scores[static_cast<int>(kind)](logits.data(), scores.data(), count);
  }
};

/// This says whether a token's given ids, if it has any, are all valid and hold its best logit.
template <class LogitAt>
bool resembles_a_choice(const RouteJob& job, int64_t token, LogitAt logit_at) {
  if (job.given.data == nullptr) return true;
  float best = -INFINITY;
  for (int choice = 0; choice < job.k(); ++choice) {
    const int32_t id = checked_index(job.given_id(token, choice), job.num_experts());
    if (id < 0) return false;
    best = greater(best, logit_at(id));
  }
  for (int expert = 0; expert < job.num_experts(); ++expert) {
    if (logit_at(expert) > best) return false;
  }
  return true;
}

class Router {
 public:
  Router(const RouteJob& job, const Isa& isa) : job_(job), scorer_(isa) {
    std::fill_n(bias_.begin(), job.num_experts() + simd::kMostLanes, 0.F);
    if (job.bias.data != nullptr) read_row(isa, job.bias, 0, bias_);
  }

  void route(int64_t token) {
    const int num_experts = job_.num_experts();
    const int k = job_.k();
    read_row(scorer_.isa, job_.logits, token, scorer_.logits);
    const bool scores_all =
        job_.ranks_by_score() || job_.needs_softmax_sums() || num_experts <= simd::kMostLanes ||
        !resembles_a_choice(job_, token, [&](int e) { return scorer_.logits[e]; });
    if (scores_all) scorer_.score(job_.weighing.score, num_experts);
    if (job_.given.data == nullptr) {
      choose();
    } else {
      for (int choice = 0; choice < k; ++choice) ids_[choice] = job_.given_id(token, choice);
    }

    std::array<float, kMaxRouteChoices + simd::kMostLanes> chosen;
    const PerExpert<float>& values = scores_all ? scorer_.scores : scorer_.logits;
    const auto is_valid = [&](int choice) { return checked_index(ids_[choice], num_experts) >= 0; };
    for (int choice = 0; choice < k; ++choice)
      chosen[choice] = is_valid(choice) ? values[ids_[choice]] : 0;
    if (!scores_all) {
      std::fill_n(chosen.begin() + k, simd::kMostLanes, 0.F);
      scorer_.isa.kernels->scores[static_cast<int>(job_.weighing.score)](chosen.data(),
                                                                         chosen.data(), k);
    }
    const float sum = std::accumulate(chosen.begin(), chosen.begin() + k, 0.F);
    for (int choice = 0; choice < k; ++choice) {
      set_id(job_.ids, token, choice, ids_[choice]);
      set_float(job_.weights, token, choice,
                is_valid(choice) ? job_.weighing.weight(chosen[choice], sum) : 0);
    }
  }

 private:
  void choose() {
    const simd::Kernels& kernels = *scorer_.isa.kernels;
    const PerExpert<float>& values = job_.ranks_by_score() ? scorer_.scores : scorer_.logits;
    kernels.make_keys(values.data(), bias_.data(), keys_.data(), job_.num_experts());
    if (job_.groups > 1) limit_to_groups();
    kernels.top_k(keys_.data(), job_.num_experts(), job_.k(), scratch_.data(), ids_.data());
  }

  float rank_of_group(const uint32_t* keys, int size) {
    if (job_.group_top <= 2) {
      uint32_t first = kExcludedKey;
      uint32_t second = kExcludedKey;
      for (int i = 0; i < size; ++i) {
        second = std::max(second, std::min(first, keys[i]));
        first = std::max(first, keys[i]);
      }
      return job_.group_top == 1 ? value_of(first) : value_of(first) + value_of(second);
    }
    auto* best = reinterpret_cast<uint32_t*>(scratch_.data());
    std::partial_sort_copy(keys, keys + size, best, best + job_.group_top, std::greater());
    return std::accumulate(best, best + job_.group_top, 0.F,
                           [](float sum, uint32_t key) { return sum + value_of(key); });
  }

  void limit_to_groups() {
    const int size = job_.group_size;
    for (int group = 0; group < job_.groups; ++group) {
      groups_[group] = uint64_t{key_of(rank_of_group(&keys_[group * size], size))} << 32 |
                       ~static_cast<uint32_t>(group);
    }
    const auto losers = groups_.begin() + job_.top_groups;
    const auto end = groups_.begin() + job_.groups;
    std::nth_element(groups_.begin(), losers, end, std::greater());
    std::for_each(losers, end, [&](uint64_t entry) {
      std::fill_n(&keys_[~static_cast<uint32_t>(entry) * size], size, kExcludedKey);
    });
  }

  const RouteJob& job_;
  Scorer scorer_;
  PerExpert<float> bias_;
  PerExpert<uint32_t> keys_;
  PerExpert<int32_t> scratch_;
  PerExpert<uint64_t> groups_;
  std::array<int32_t, kMaxRouteChoices + 1> ids_;
};

/// So few comparisons take less time than the vector loops' latency.
constexpr int kFewComparisons = 32;

bool is_tiny(const RouteJob& job) {
  return job.num_experts() * job.k() <= kFewComparisons && !job.ranks_by_score() &&
         !job.needs_softmax_sums();
}

/// This returns false for given ids that it cannot weigh.
template <class T>
bool route_tiny(const RouteJob& job, int64_t token) {
  const T* logits = row_of<T>(job.logits, token);
  std::array<float, kFewComparisons> scores;
  const auto logit = [&](int expert) { return static_cast<float>(widen(logits[expert])); };
  const int num_experts = job.num_experts();
  if (!resembles_a_choice(job, token, logit)) return false;
  std::array<uint64_t, kFewComparisons> entries;
  for (int expert = 0; expert < num_experts; ++expert)
    entries[expert] = uint64_t{key_of(logit(expert))} << 32 | ~static_cast<uint32_t>(expert);
  const auto best_left = [&] {
    uint64_t best = 0;
    for (int expert = 0; expert < num_experts; ++expert) best = greater(best, entries[expert]);
    return static_cast<int32_t>(~static_cast<uint32_t>(best));
  };
  const int32_t best = best_left();
  float sum = 0;
  for (int choice = 0; choice < job.k(); ++choice) {
    const int32_t id = job.given.data != nullptr ? job.given_id(token, choice)
                       : choice == 0             ? best
                                                 : best_left();
    set_id(job.ids, token, choice, id);
    entries[id] = 0;
    scores[choice] = job.weighing.score_of(logit(id), {logit(best), 1});
    sum += scores[choice];
  }
  for (int choice = 0; choice < job.k(); ++choice)
    set_float(job.weights, token, choice, job.weighing.weight(scores[choice], sum));
  return true;
}

void backward(const RouteBackwardJob& job, int64_t token, Scorer& scorer) {
  const auto num_experts = static_cast<int>(job.logits.cols);
  const auto k = static_cast<int>(job.ids.cols);
  const bool is_softmax = job.weighing.score == Score::kSoftmax;
  const auto* grads = row_of<float>(job.grad_weights, token);
  read_row(scorer.isa, job.logits, token, scorer.logits);
  if (is_softmax) scorer.score(Score::kSoftmax, num_experts);

  std::array<int32_t, kMaxRouteChoices> ids;
  std::array<float, kMaxRouteChoices> chosen;
  float sum = 0;
  float dot = 0;
  for (int choice = 0; choice < k; ++choice) {
    const int32_t id = ids[choice] = checked_index(integer_at(job.ids, token, choice), num_experts);
    if (id < 0) continue;
    chosen[choice] = is_softmax ? scorer.scores[id] : job.weighing.score_of(scorer.logits[id], {});
    sum += chosen[choice];
    dot += chosen[choice] * grads[choice];
  }
  PerExpert<float>& out = scorer.scores;
  const float shared = job.weighing.shared_gradient(sum, dot);
  for (int expert = 0; expert < num_experts; ++expert)
    out[expert] = is_softmax ? out[expert] * shared : 0;
  for (int choice = 0; choice < k; ++choice) {
    const int32_t id = ids[choice];
    if (id >= 0)
      out[id] +=
          job.weighing.own_gradient(grads[choice], scorer.logits[id], chosen[choice], sum, dot);
  }
  scorer.isa.rows(job.logits.dtype)
      .from_floats(out.data(), address_of(job.grad_logits, token), num_experts);
}

}  // namespace
}  // namespace cpu

void backend::route(const Cpu& device, const RouteJob& job) {
  const cpu::Isa& isa = cpu::isa();
  if (cpu::is_tiny(job)) {
    return visit_float(job.logits.dtype, [&]<class T>(T) {
      cpu::for_each(device, job.logits.rows, cpu::kFewComparisons, [&](int64_t token) {
        if (!cpu::route_tiny<T>(job, token)) cpu::Router(job, isa).route(token);
      });
    });
  }
  cpu::for_ranges(device, job.logits.rows, cpu::token_cost(job.logits),
                  [&](int64_t begin, int64_t end) {
                    cpu::Router router(job, isa);
                    for (int64_t token = begin; token < end; ++token) router.route(token);
                  });
}

void backend::route_backward(const Cpu& device, const RouteBackwardJob& job) {
  const cpu::Isa& isa = cpu::isa();
  cpu::for_ranges(device, job.logits.rows, cpu::token_cost(job.logits),
                  [&](int64_t begin, int64_t end) {
                    cpu::Scorer scorer(isa);
                    for (int64_t token = begin; token < end; ++token)
                      cpu::backward(job, token, scorer);
                  });
}

}  // namespace tokenyard::detail
