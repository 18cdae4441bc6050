// Which way the binding should run a layer. Private: it may change in any release.
#pragma once

#include <cstdint>

#include "tokenyard/device.h"
#include "tokenyard/matrix.h"

namespace tokenyard::detail {

struct LayerShape {
  DType dtype;
  int64_t num_experts;
  int64_t hidden;
  int64_t width;
  bool is_packed = false;
  bool is_transposed = false;
  /// It lets more slots be streamed. A caller that has only the shapes leaves it false.
  bool suits_wide_teams = false;
};

struct LayerPath {
  /// A call with ids, no gradient and up to this many slots takes `decode`. It may be -1.
  int64_t most_streamed_slots;
  /// Whether other calls take PyTorch's grouped GEMM, and not `expert_mlp`.
  bool uses_torch;
};

LayerPath layer_path(const Device& device, const LayerShape& shape);

}  // namespace tokenyard::detail
