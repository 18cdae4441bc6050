// These are the expert layer's public functions, and what its two passes share.
#include "core/experts/adapter.h"
#include "tokenyard/decode.h"

namespace tokenyard {
namespace detail {

LayerCall::LayerCall(const Launcher& launcher, const Experts& experts, const Batch& given)
    : launch(launcher),
      layer(checked_layer(kCheck, experts, given.x.dtype)),
      batch(given),
      choice() {
  kCheck.slots(batch.x.rows, batch.k);
  check_rows(kCheck, batch.num_rows(), layer.num_experts, layer.up);
  choice = choose(layer, batch, launch.machine);
}

void LayerCall::check_tokens(const ConstMatrix& weights, int64_t num_tokens) const {
  kCheck.floats("x", batch.x, num_tokens, layer.hidden(),
                "a row per token, as wide as w_up's input");
  kCheck.floats("weights", weights, num_tokens, batch.k, "one per slot");
}

int64_t saved_columns(const Layer& layer) { return padded_rank(layer.up) + layer.up.outputs(); }

Saved LayerCall::checked_saved(std::span<const std::byte> saved) const {
  const int64_t rows = batch.num_rows();
  kCheck.buffer("saved", saved, rows * saved_columns(layer) * size_of(layer.dtype()));
  const Matrix low(const_cast<std::byte*>(saved.data()), layer.dtype(), rows,
                   padded_rank(layer.up));
  return {low, {address_of(low, rows), layer.dtype(), rows, layer.up.outputs()}};
}

void LayerCall::reduce(const ReduceJob& job, const RowMap& row_map) const {
  if (job.out.rows * job.out.cols == 0) return;
  launch("combine", [&](const auto& on) { backend::reduce(on, job, row_map); });
}

}  // namespace detail

namespace {

using detail::LayerCall;

/// A size of scratch needs only the shape of the tokens.
ConstMatrix tokens_for(const Experts& experts, int64_t num_tokens = 0) {
  return {nullptr, experts.up.weight.dtype, num_tokens, 0};
}

LayerCall streamed(const Device& device, const Experts& experts, ConstMatrix x, int64_t k) {
  LayerCall call({device}, experts, {x, k, true});
  if (x.dtype == DType::kFloat64)
    LayerCall::kCheck.fail("the experts must be float16, bfloat16 or float32");
  call.choice = choose_stream(call.layer, call.batch, call.launch.machine);
  return call;
}

}  // namespace

size_t expert_mlp_scratch_bytes(const Device& device, int64_t num_rows, const Experts& experts) {
  return LayerCall({device}, experts, {.x = tokens_for(experts), .plan_rows = num_rows})
      .forward_scratch_bytes();
}

size_t expert_mlp_saved_bytes(int64_t num_rows, const Experts& experts) {
  const detail::Layer layer = checked_layer(LayerCall::kCheck, experts, experts.up.weight.dtype);
  check_rows(LayerCall::kCheck, num_rows, layer.num_experts, layer.up);
  return num_rows * saved_columns(layer) * detail::size_of(layer.dtype());
}

void expert_mlp(const Device& device, ConstMatrix x, const Plan& plan, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                const ExpertMlpOptions& options) {
  LayerCall({device}, experts, {x, plan.k, false, std::ssize(plan.sources)})
      .forward({weights, out, {}, plan, options}, scratch);
}

size_t expert_mlp_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                                const Experts& experts) {
  return LayerCall({device}, experts, {tokens_for(experts, num_tokens), k, true})
      .forward_scratch_bytes();
}

void expert_mlp(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
                const Experts& experts, Matrix out, Scratch scratch,
                std::optional<ConstMatrix> add) {
  LayerCall({device}, experts, {x, expert_ids.cols, true})
      .forward({weights, out, expert_ids, {}, {add}}, scratch);
}

size_t expert_mlp_backward_scratch_bytes(const Device& device, int64_t num_rows,
                                         const Experts& experts) {
  return LayerCall({device}, experts, {tokens_for(experts), 0, false, num_rows, true})
      .backward_scratch_bytes();
}

void expert_mlp_backward(const Device& device, ConstMatrix grad, ConstMatrix x, const Plan& plan,
                         ConstMatrix weights, const Experts& experts,
                         std::span<const std::byte> saved, const ExpertGradients& out,
                         Scratch scratch) {
  LayerCall({device}, experts, {x, plan.k, false, std::ssize(plan.sources), true})
      .backward({grad, weights, plan, saved, out}, scratch);
}

bool prefers_decode(const Device& device, int64_t num_tokens, int64_t k, const Experts& experts) {
  return LayerCall({device}, experts, {tokens_for(experts, num_tokens), k, true}).choice.path ==
         detail::Path::kStream;
}

size_t decode_scratch_bytes(const Device& device, int64_t num_tokens, int64_t k,
                            const Experts& experts) {
  return streamed(device, experts, tokens_for(experts, num_tokens), k).forward_scratch_bytes();
}

void decode(const Device& device, ConstMatrix x, ConstMatrix expert_ids, ConstMatrix weights,
            const Experts& experts, Matrix out, Scratch scratch, std::optional<ConstMatrix> add) {
  streamed(device, experts, x, expert_ids.cols)
      .forward({weights, out, expert_ids, {}, {add}}, scratch);
}

}  // namespace tokenyard
