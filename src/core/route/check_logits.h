#pragma once

#include "core/check.h"
#include "core/route/job.h"

namespace tokenyard::detail {

inline void check_logits(const Check& check, const ConstMatrix& logits, Score score) {
  check.floats("logits", logits);
  check.range("the number of tokens", logits.rows);
  check.range("the number of experts", logits.cols, 1, kMaxRouteExperts);
  if (score > Score::kSqrtSoftplus)
    check.fail("score has the unknown value ", static_cast<int64_t>(score));
}

}  // namespace tokenyard::detail
