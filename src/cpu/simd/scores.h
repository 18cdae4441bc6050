// These are the router's loops over one token's experts. kernels.h says what each one does.
#pragma once

#include "cpu/simd/kernels.h"
#include "cpu/simd/math.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

inline float largest_lane(Floats x) {
  float result = x[0];
  for (int lane = 1; lane < kLanes; ++lane) result = x[lane] > result ? x[lane] : result;
  return result;
}

inline float largest(const float* values, int count) {
  Floats best = splat(-__builtin_inff());
  for (int i = 0; i < count; i += kLanes) {
    const auto next = load<Floats>(values + i);
    best = (lane_numbers() + i < count) & (next > best) ? next : best;
  }
  return largest_lane(best);
}

inline void softmax(const float* logits, float* scores, int count) {
  const float shift = largest(logits, count);
  Floats sums{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats powers = exponential(load<Floats>(logits + i) - shift);
    store(scores + i, powers);
    sums += lane_numbers() + i < count ? powers : Floats{};
  }
  const auto sum = total<float>(sums);
  for (int i = 0; i < count; i += kLanes) store(scores + i, load<Floats>(scores + i) / sum);
}

inline void sigmoids(const float* logits, float* scores, int count) {
  for (int i = 0; i < count; i += kLanes) store(scores + i, sigmoid(load<Floats>(logits + i)));
}

inline void sqrt_softplus(const float* logits, float* scores, int count) {
  for (int i = 0; i < count; i += kLanes)
    store(scores + i, square_root(softplus(load<Floats>(logits + i))));
}

inline void make_keys(const float* values, const float* bias, uint32_t* keys, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats sums = load<Floats>(values + i) + load<Floats>(bias + i) + 0.F;
    const Words flips = cast_bits<Words>(cast_bits<Ints>(sums) >> 31) | 0x80000000U;
    const Words key = is_nan(sums) ? Words{} + 1 : cast_bits<Words>(sums) ^ flips;
    store(keys + i, lane_numbers() + i < count ? key : Words{});
  }
}

/// This deals the keys into columns. The k-th best of the columns' maxima is at most the k-th best
/// key.
inline uint32_t threshold(const uint32_t* keys, int count, int k) {
  constexpr int kMostColumns = 128;
  const int padded = (count + kLanes - 1) / kLanes * kLanes;
  const int wanted = (2 * k + kLanes - 1) / kLanes * kLanes;
  const int columns = wanted < padded ? wanted : padded;
  uint32_t maxima[kMostColumns];
  for (int column = 0; column < columns; column += kLanes) {
    auto best = load<Words>(keys + column);
    for (int i = column + columns; i < count; i += columns) {
      const auto next = load<Words>(keys + i);
      best = next > best ? next : best;
    }
    store(maxima + column, best);
  }
  Words passing{};
  for (int column = 0; column < columns; column += kLanes) {
    const auto own = load<Words>(maxima + column);
    Ints at_or_above{};
    for (int other = 0; other < columns; ++other) at_or_above -= maxima[other] >= own;
    passing = (at_or_above >= k) & (own > passing) ? own : passing;
  }
  uint32_t result = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    result = passing[lane] > result ? passing[lane] : result;
  return result;
}

inline void top_k(const uint32_t* keys, int count, int k, int32_t* scratch, int32_t* ids) {
  const uint32_t least = count > 2 * kLanes ? threshold(keys, count, k) : 0;
  int32_t* experts = scratch;
  int found = 0;
  for (int expert = 0; expert < count; ++expert) {
    experts[found] = expert;
    found += keys[expert] >= least ? 1 : 0;
  }
  if (found > 4 * k + 2 * kLanes) {  // With many ties, counting would take too long.
    int size = 0;
    for (int i = 0; i < found; ++i) {
      if (size == k && keys[experts[i]] <= keys[ids[k - 1]]) continue;
      int place = size < k ? size++ : k - 1;
      for (; place > 0 && keys[ids[place - 1]] < keys[experts[i]]; --place)
        ids[place] = ids[place - 1];
      ids[place] = experts[i];
    }
    return;
  }
  // A survivor's place is the number of others that beat it. Counting has no branch to mispredict.
  for (int first = 0; first < found; first += kLanes) {
    Words own{};
    for (int lane = 0; lane < kLanes; ++lane)
      own[lane] = keys[experts[first + lane < found ? first + lane : 0]];
    Ints places{};
    for (int other = 0; other < found; ++other) {
      const uint32_t key = keys[experts[other]];
      places -= (key > own) | ((key == own) & (other < lane_numbers() + first));
    }
    for (int lane = 0; lane < kLanes && first + lane < found; ++lane)
      ids[places[lane] < k ? places[lane] : k] = experts[first + lane];
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
