// These choose experts: router logits [T, E] give k weights and expert ids for each token.
#pragma once

#include <cstdint>
#include <optional>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard {

/// This says how logits become scores. All are computed in float32.
enum class Score : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteOptions {
  Score score = Score::kSoftmax;
  /// This divides a token's weights by their sum plus 1e-20.
  bool renormalize = false;
  /// These [1, E] floats are added to the scores to choose experts, but not to weigh them.
  std::optional<ConstMatrix> bias = std::nullopt;
  /// Experts form `groups` equal runs. A group ranks by the sum of its best `group_top` keys, and
  /// only experts in the best `top_groups` groups can be chosen.
  int64_t groups = 1;
  int64_t top_groups = 1;
  int64_t group_top = 2;
  /// This multiplies the weights, last of all.
  double scale = 1;
  /// These [T, k] int32 or int64 ids are weighed in place of chosen ones. One out of range gets 0.
  std::optional<ConstMatrix> expert_ids = std::nullopt;
};

/// This writes float `weights` and int32 or int64 `expert_ids`, both [T, k], best first. Experts
/// rank by score plus bias, or by logit if there is neither bias nor groups. Ties go to the lower
/// id and NaN ranks last, so chosen ids are always valid and distinct. E is at most 4,096, and k at
/// most 64.
void route(const Device& device, ConstMatrix logits, Matrix weights, Matrix expert_ids,
           const RouteOptions& options = {});

/// This writes the gradient of the logits, given the ids that `route` wrote. Of the options it
/// reads `score`, `renormalize` and `scale`.
void route_backward(const Device& device, ConstMatrix grad_weights, ConstMatrix logits,
                    ConstMatrix expert_ids, Matrix grad_logits, const RouteOptions& options = {});

}  // namespace tokenyard
