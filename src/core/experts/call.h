// A LayerCall is one call of the expert layer: its checked weights, its batch and its kernels.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "core/backend.h"
#include "core/cache/cache.h"
#include "core/choice/choice.h"

namespace tokenyard::detail {

/// Every launch of the layer goes through this, so `explain` reports just what a call would run.
struct Launcher {
  const Device& device;
  /// If this is set, nothing is launched, and each launch adds a line to it.
  std::string* log = nullptr;
  Machine machine = machine_of(device);

  /// This calls run(the CPU or the CUDA device).
  template <class Run>
  void operator()(std::string_view name, Run run, const Product* product = nullptr) const {
    if (log == nullptr) return std::visit(run, device);
    *log += product != nullptr ? message(name, name_of(product->kernel)) : std::string(name);
    if (product != nullptr && !product->obstacle.empty())
      *log += message(". A quicker kernel is ruled out", product->obstacle);
    *log += '\n';
  }

  /// This brings the experts of an offloaded weight to the device. A resident one needs no lease.
  [[nodiscard]] Lease fetch(const CachedWeight* weight, const Demand& demand) const {
    Lease lease;
    if (weight == nullptr || demand.num_slots == 0) return lease;
    (*this)("fetch the experts that the cache lacks",
            [&](const auto&) { lease = weight->cache->fetch(device, *weight->layer, demand); });
    return lease;
  }
};

struct ForwardArguments {
  ConstMatrix weights;
  Matrix out;
  /// These two are as the batch says.
  ConstMatrix ids = {};
  Plan plan = {};
  ExpertMlpOptions options = {};
};

struct BackwardArguments {
  ConstMatrix grad;
  ConstMatrix weights;
  Plan plan;
  std::span<const std::byte> saved;
  ExpertGradients out;
};

/// The forward pass keeps these for the backward pass.
struct Saved {
  Matrix low;  // These are the tokens at the rank of the up weight's LoRA.
  Matrix pre;
};

struct LayerCall {
  static constexpr Check kCheck{"expert_mlp"};

  Launcher launch;
  Layer layer;
  Batch batch;
  Choice choice;

  LayerCall(const Launcher& launcher, const Experts& experts, const Batch& given);

  [[nodiscard]] size_t forward_scratch_bytes() const;
  void forward(const ForwardArguments& arguments, Scratch scratch) const;
  [[nodiscard]] size_t backward_scratch_bytes() const;
  void backward(const BackwardArguments& arguments, Scratch scratch) const;

  /// This checks the arguments of both passes.
  void check_tokens(const ConstMatrix& weights, int64_t num_tokens) const;
  [[nodiscard]] Saved checked_saved(std::span<const std::byte> saved) const;
  /// This sums each token's rows.
  void reduce(const ReduceJob& job, const RowMap& row_map) const;
};

/// This counts the columns that the forward pass saves of each row.
int64_t saved_columns(const Layer& layer);

}  // namespace tokenyard::detail
