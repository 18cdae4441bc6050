// These jobs describe the router's losses. Each loss is the sum of its tokens' terms times a
// factor.
#pragma once

#include <cstdint>

#include "core/common.h"
#include "tokenyard/detail/router_losses.h"

namespace tokenyard::detail {

struct RoutedTokens {
  ConstMatrix logits;
  Score score;
  ConstMatrix mask;

  [[nodiscard]] TOKENYARD_INLINE bool is_real(int64_t token) const {
    return mask.data == nullptr || *row_of<uint8_t>(mask, token) != 0;
  }
};

/// These sums over all tokens and experts give the losses.
struct LossTotals {
  double balance;
  double z;
  double real_tokens;
  double demand;
};

struct RouterLossesJob {
  RoutedTokens tokens;
  const int32_t* demand;
  /// This is scratch, with a column for each loss and a row for each token.
  Losses<Matrix> terms;
  Losses<Matrix> out;
  Losses<Matrix> factors;

  template <class S>
  TOKENYARD_INLINE void keep(int64_t token, Losses<S> own) const {
    *row_of<S>(terms.balance, token) = own.balance;
    *row_of<S>(terms.z, token) = own.z;
  }

  /// This adds up the tokens and experts `first`, `first + step` and so on.
  template <class S>
  [[nodiscard]] TOKENYARD_INLINE LossTotals totals(int first, int step) const {
    LossTotals sums{};
    for (int64_t token = first; token < tokens.logits.rows; token += step) {
      sums.balance += *row_of<S>(terms.balance, token);
      sums.z += *row_of<S>(terms.z, token);
      sums.real_tokens += tokens.is_real(token) ? 1 : 0;
    }
    for (int expert = first; expert < tokens.logits.cols; expert += step)
      sums.demand += demand[expert];
    return sums;
  }

  /// This writes the factors of the experts `first`, `first + step` and so on, and the caller with
  /// expert 0 writes the rest. Without real tokens or demand, a sum is 0, and so is its loss.
  template <class S>
  TOKENYARD_INLINE void finish(const LossTotals& sums, int first, int step) const {
    const double of_z = 1 / greater(sums.real_tokens, 1.0);
    const double of_balance =
        of_z * static_cast<double>(tokens.logits.cols) / greater(sums.demand, 1.0);
    for (int expert = first; expert < tokens.logits.cols; expert += step)
      row_of<S>(factors.balance, 0)[expert] = static_cast<S>(of_balance * demand[expert]);
    if (first != 0) return;
    *row_of<S>(factors.z, 0) = static_cast<S>(of_z);
    *row_of<S>(out.balance, 0) = static_cast<S>(of_balance * sums.balance);
    *row_of<S>(out.z, 0) = static_cast<S>(of_z * sums.z);
  }
};

struct RouterLossesBackwardJob {
  RoutedTokens tokens;
  Losses<ConstMatrix> grads;
  Losses<ConstMatrix> factors;
  Matrix grad_logits;

  /// These stand in for the demand, and already hold the balance loss's factor.
  template <class S>
  [[nodiscard]] TOKENYARD_INLINE const S* scaled_demand() const {
    return row_of<S>(factors.balance, 0);
  }

  template <class S>
  [[nodiscard]] TOKENYARD_INLINE Losses<S> grads_of_terms() const {
    return {*row_of<S>(grads.balance, 0), *row_of<S>(grads.z, 0) * *row_of<S>(factors.z, 0)};
  }
};

}  // namespace tokenyard::detail
