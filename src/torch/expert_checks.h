// The shapes, dtypes and devices of the expert layer's tensors. No data is read, so one set of
// words serves every batch size and kernel.
#pragma once

#include <cstdint>
#include <optional>

#include "call.h"

namespace tokenyard::binding {

/// A plan's `rows`, `sources` and `offsets`, or in `slots` alone the expert ids.
struct Routing {
  Tensor slots;
  OptionalTensor sources;
  OptionalTensor offsets;
};

struct LoraTensors {
  OptionalTensor a;
  OptionalTensor b;
  double scale;
};

struct LayerTensors {
  Tensor x;
  Tensor weights;
  WeightTensors w_up;
  WeightTensors w_down;
  OptionalTensor b_up;
  OptionalTensor b_down;
  LoraTensors lora_up;
  LoraTensors lora_down;
  OptionalTensor add;
  Routing routing;
};

struct LinearTensors {
  Tensor rows;
  WeightTensors weight;
  OptionalTensor bias;
  Routing plan;
};

/// Without an activation, a function of the caller's stands in. With `may_mix_dtypes`, autocast is
/// yet to convert the tensors that meet in a GEMM.
void check_layer(const LayerTensors& given, const std::optional<Activation>& activation,
                 bool may_mix_dtypes);
void check_linear(const LinearTensors& given, bool may_mix_dtypes);

}  // namespace tokenyard::binding
