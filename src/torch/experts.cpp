// expert_mlp and grouped_linear, each as one operator each way.
#include <torch/csrc/stable/ops.h>

#include <array>
#include <tuple>
#include <vector>

#include "activation.h"
#include "expert_checks.h"
#include "operators.h"
#include "plans.h"
#include "tokenyard/detail/layer_path.h"

namespace tokenyard::binding {
namespace {

using torch::headeronly::ScalarType;

/// `dtype` is that of the rows, which a packed weight's values take.
ExpertLinear linear_of(Call& call, Name name, const WeightTensors& weight,
                       const OptionalTensor& bias, DType dtype, bool allow_tf32) {
  ExpertLinear linear;
  if (weight.is_packed()) {
    linear.packed = call.packed(name, weight);
    linear.weight = {nullptr, dtype, weight.data.size(1), weight.shape()[2]};
  } else {
    linear = call.stacked(name, weight.data);
  }
  if (bias) linear.bias = call.floats("the bias", *bias);
  linear.allow_tf32 = allow_tf32;
  return linear;
}

std::optional<LoRA> lora_of(const Call& call, const LoraTensors& given) {
  if (!given.a || !given.b) return std::nullopt;
  return LoRA{call.factor("a", *given.a), call.factor("b", *given.b),
              static_cast<float>(given.scale)};
}

Plan plan_of(Call& call, const Routing& routing) {
  Plan view = plan_view(call, routing.slots, routing.sources.value_or(routing.slots));
  if (routing.offsets) view.offsets = call.array("plan.offsets", *routing.offsets);
  return view;
}

/// Allocates the gradients that a bit each asks for, in the order in which they are requested.
class Gradients {
 public:
  Gradients(const Call& call, int64_t wanted) : call_(call), wanted_(wanted) {}

  std::optional<Matrix> like(const OptionalTensor& tensor) {
    if (!takes_next() || !tensor) return std::nullopt;
    const Output out = call_.empty(shape_of(*tensor), dtype_of(*tensor));
    tensors.push_back(out.tensor);
    return out.matrix;
  }

  /// A transposed weight's gradient is transposed too.
  LinearGradients like(const WeightTensors& given, const ExpertLinear& linear) {
    if (!takes_next()) return {};
    if (given.is_packed()) call_.fail("a packed weight is frozen, and has no gradient");
    const Tensor& weight = given.data;
    const ConstMatrix& one = linear.weight;
    const Output out =
        call_.empty(std::array{weight.size(0), one.rows, one.cols}, dtype_of(weight));
    tensors.push_back(linear.transposed ? torch::stable::transpose(out.tensor, 1, 2) : out.tensor);
    return {Matrix(out.matrix.data, one.dtype, one.rows, one.cols), one.rows * one.cols};
  }

  std::optional<Factor> like_factor(const OptionalTensor& tensor) {
    const std::optional<Matrix> out = like(tensor);
    if (!out || !tensor) return std::nullopt;
    const int64_t rows = tensor->size(1);
    return Factor{out->data, out->dtype, rows, out->cols, rows * out->cols, out->cols};
  }

  std::vector<Tensor> tensors;

 private:
  bool takes_next() { return (std::exchange(wanted_, wanted_ >> 1) & 1) != 0; }

  const Call& call_;
  int64_t wanted_;
};

/// One call of the layer, on checked tensors.
class Layer {
 public:
  Layer(const LayerTensors& given, const Activation& activation, bool allow_tf32)
      : given_(given),
        call_("expert_mlp", "x", given.x),
        x_(call_.floats("x", given.x)),
        weights_(call_.floats("weights", given.weights)),
        add_(given.add ? std::optional(call_.floats("add", *given.add)) : std::nullopt),
        experts_{given.w_up.data.size(0),
                 linear_of(call_, "w_up", given.w_up, given.b_up, x_.dtype, allow_tf32),
                 linear_of(call_, "w_down", given.w_down, given.b_down, x_.dtype, allow_tf32),
                 activation} {
    experts_.up.lora = lora_of(call_, given.lora_up);
    experts_.down.lora = lora_of(call_, given.lora_down);
  }

  Tensor infer() {
    const Device& device = call_.device();
    if (given_.routing.sources) return forward(plan_of(call_, given_.routing), std::nullopt);
    if (!prefers_decode(device, weights_.rows, weights_.cols, experts_))
      return forward(plan_of(call_, make_plan()), std::nullopt);
    const ConstMatrix ids = call_.integers("routing", given_.routing.slots);
    const Scratch scratch =
        call_.scratch(decode_scratch_bytes(device, ids.rows, ids.cols, experts_));
    const Output out = call_.empty(shape_of(given_.x), dtype_of(given_.x));
    decode(device, x_, ids, weights_, experts_, out.matrix, scratch, add_);
    return out.tensor;
  }

  /// The result, what is saved, and the arrays of the plan, which are empty if one was given.
  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> train() {
    const bool is_given = given_.routing.sources.has_value();
    const Routing routing = is_given ? given_.routing : make_plan();
    const Plan plan = plan_of(call_, routing);
    const Output saved = call_.empty(
        std::array{std::ssize(plan.sources),
                   static_cast<int64_t>(expert_mlp_saved_bytes(1, experts_) /
                                        aoti_torch_dtype_element_size(dtype_of(given_.x)))},
        dtype_of(given_.x));
    const auto made = [&](const OptionalTensor& array) {
      return array && !is_given
                 ? *array
                 : call_.empty(std::array{int64_t{0}}, aoti_torch_dtype_int32()).tensor;
    };
    return {forward(plan, bytes_of(saved.tensor)), saved.tensor, made(routing.slots),
            made(routing.sources), made(routing.offsets)};
  }

  std::vector<Tensor> backward(const Tensor& grad, const Tensor& saved, int64_t wanted) {
    const Plan plan = plan_of(call_, given_.routing);
    call_.floats("the saved rows", saved);
    const Tensor dense = torch::stable::contiguous(saved);
    Gradients made(call_, wanted);
    ExpertGradients out{made.like(given_.x), made.like(given_.weights),
                        made.like(given_.w_up, experts_.up),
                        made.like(given_.w_down, experts_.down)};
    out.up.bias = made.like(given_.b_up);
    out.down.bias = made.like(given_.b_down);
    out.up.lora_a = made.like_factor(given_.lora_up.a);
    out.up.lora_b = made.like_factor(given_.lora_up.b);
    out.down.lora_a = made.like_factor(given_.lora_down.a);
    out.down.lora_b = made.like_factor(given_.lora_down.b);
    const Scratch scratch = call_.scratch(
        expert_mlp_backward_scratch_bytes(call_.device(), std::ssize(plan.sources), experts_));
    expert_mlp_backward(call_.device(), call_.floats("grad", grad), x_, plan, weights_, experts_,
                        bytes_of(dense), out, scratch);
    return made.tensors;
  }

 private:
  static std::span<std::byte> bytes_of(const Tensor& dense) {
    return {static_cast<std::byte*>(const_cast<void*>(dense.const_data_ptr())),
            static_cast<size_t>(dense.numel()) * aoti_torch_dtype_element_size(dtype_of(dense))};
  }

  const Routing& make_plan() {
    const auto [rows, sources, counts, offsets, demand] =
        plan_ids(call_, given_.routing.slots, call_.integers("routing", given_.routing.slots),
                 experts_.count, {});
    return made_plan_.emplace(Routing{rows, sources, offsets});
  }

  Tensor forward(const Plan& plan, std::optional<std::span<std::byte>> saved) {
    const Scratch scratch =
        call_.scratch(expert_mlp_scratch_bytes(call_.device(), std::ssize(plan.sources), experts_));
    const Output out = call_.empty(shape_of(given_.x), dtype_of(given_.x));
    expert_mlp(call_.device(), x_, plan, weights_, experts_, out.matrix, scratch, {add_, saved});
    return out.tensor;
  }

  const LayerTensors& given_;
  Call call_;
  ConstMatrix x_;
  ConstMatrix weights_;
  std::optional<ConstMatrix> add_;
  Experts experts_;
  std::optional<Routing> made_plan_;
};

/// Converts the tensors that meet in a GEMM. A batch that is streamed leaves float32 weights as
/// they are, since converting them all would take far longer than reading the few that it needs.
void apply_autocast(LayerTensors& given, ScalarType dtype) {
  const Call call("expert_mlp", "x", given.x);
  const std::vector<int64_t> down = given.w_down.shape();
  if (!given.routing.sources && given.w_up.data.scalar_type() == ScalarType::Float &&
      given.w_down.data.scalar_type() == ScalarType::Float &&
      given.weights.numel() <=
          detail::layer_path(call.device(), {DType::kFloat32, down[0], down[1], down[2]})
              .most_streamed_slots) {
    dtype = ScalarType::Float;
  }
  given.x = call.converted(given.x, dtype);
  for (WeightTensors* weight : {&given.w_up, &given.w_down}) {
    if (!weight->is_packed()) weight->data = call.converted(weight->data, dtype);
  }
  for (OptionalTensor* bias : {&given.b_up, &given.b_down}) {
    if (*bias) *bias = call.converted(**bias, dtype);
  }
}

// These spell out python/tokenyard/_experts/arguments.py's LayerArguments.
#define TOKENYARD_LAYER_SCHEMA                                                                   \
  "Tensor x, Tensor weights, Tensor w_up, Tensor w_down, Tensor? b_up, Tensor? b_down, Tensor? " \
  "up_a, Tensor? up_b, Tensor? down_a, Tensor? down_b, Tensor? add, Tensor routing, Tensor? "    \
  "sources, Tensor? offsets, Tensor? up_scales, Tensor? up_zeros, "                              \
  "Tensor? down_scales, Tensor? down_zeros, int[] up_packing, int[] down_packing, float "        \
  "up_scale, float down_scale, " TOKENYARD_ACTIVATION ", bool allow_tf32"

/// Makes `Run(tensors, activation, allow_tf32, extra...)` an operator with that schema.
template <auto Run, class... Extra>
auto layer_op(Tensor x, Tensor weights, Tensor w_up, Tensor w_down, OptionalTensor b_up,
              OptionalTensor b_down, OptionalTensor up_a, OptionalTensor up_b,
              OptionalTensor down_a, OptionalTensor down_b, OptionalTensor add, Tensor routing,
              OptionalTensor sources, OptionalTensor offsets, OptionalTensor up_scales,
              OptionalTensor up_zeros, OptionalTensor down_scales, OptionalTensor down_zeros,
              std::vector<int64_t> up_packing, std::vector<int64_t> down_packing, double up_scale,
              double down_scale, int64_t kind, int64_t layout, double alpha, double limit,
              double up_offset, bool allow_tf32, const Extra&... extra) {
  LayerTensors given{
      std::move(x),
      std::move(weights),
      {std::move(w_up), std::move(up_scales), std::move(up_zeros), std::move(up_packing)},
      {std::move(w_down), std::move(down_scales), std::move(down_zeros), std::move(down_packing)},
      std::move(b_up),
      std::move(b_down),
      {std::move(up_a), std::move(up_b), up_scale},
      {std::move(down_a), std::move(down_b), down_scale},
      std::move(add),
      {std::move(routing), std::move(sources), std::move(offsets)}};
  return Run(given, activation_of(kind, layout, alpha, limit, up_offset), allow_tf32, extra...);
}

Tensor infer(LayerTensors& given, const Activation& activation, bool allow_tf32,
             std::optional<ScalarType> autocast) {
  check_layer(given, activation, autocast.has_value());
  if (!autocast) return Layer(given, activation, allow_tf32).infer();
  const ScalarType own = given.x.scalar_type();
  apply_autocast(given, *autocast);
  const Tensor out = Layer(given, activation, false).infer();
  return Call("expert_mlp", "x", out).converted(out, own);
}

auto train(LayerTensors& given, const Activation& activation, bool allow_tf32) {
  check_layer(given, activation, false);
  return Layer(given, activation, allow_tf32).train();
}

std::vector<Tensor> backward(LayerTensors& given, const Activation& activation, bool allow_tf32,
                             const Tensor& grad, const Tensor& saved, int64_t wanted) {
  check_layer(given, activation, false);
  return Layer(given, activation, allow_tf32).backward(grad, saved, wanted);
}

void check(LayerTensors& given, const Activation& activation, bool, bool is_fused, bool autocasts) {
  check_layer(given, is_fused ? std::optional(activation) : std::nullopt, autocasts);
}

std::tuple<int64_t, bool> layer_path_op(int64_t gpu, ScalarType dtype, int64_t num_experts,
                                        int64_t hidden, int64_t width, bool is_packed,
                                        bool is_transposed) {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (gpu >= 0) guard.emplace(static_cast<int32_t>(gpu));
  const auto path = detail::layer_path(
      gpu >= 0 ? Device(Cuda{}) : Cpu{},
      {library_dtype(dtype), num_experts, hidden, width, is_packed, is_transposed});
  return {path.most_streamed_slots, path.uses_torch};
}

#define TOKENYARD_LINEAR_SCHEMA                                                         \
  "Tensor rows, Tensor weight, Tensor? bias, Tensor plan_rows, Tensor sources, Tensor " \
  "offsets, Tensor? scales, Tensor? zeros, int[] packing, bool allow_tf32"

/// One call of grouped_linear.
struct Linear {
  Call call;
  Plan plan;
  ConstMatrix rows;
  ExpertLinear linear;
  Scratch scratch;

  Linear(const LinearTensors& given, bool allow_tf32)
      : call("grouped_linear", "rows", (check_linear(given, false), given.rows)),
        plan(plan_of(call, given.plan)),
        rows(call.floats("rows", given.rows)),
        linear(linear_of(call, "weight", given.weight, given.bias, rows.dtype, allow_tf32)),
        scratch(call.scratch(grouped_linear_scratch_bytes(call.device(), rows.rows,
                                                          given.weight.data.size(0), linear))) {}
};

/// Makes `Run(tensors, allow_tf32, extra...)` an operator with that schema.
template <auto Run, class... Extra>
auto linear_op(Tensor rows, Tensor weight, OptionalTensor bias, Tensor plan_rows, Tensor sources,
               Tensor offsets, OptionalTensor scales, OptionalTensor zeros,
               std::vector<int64_t> packing, bool allow_tf32, const Extra&... extra) {
  const LinearTensors given{
      std::move(rows),
      {std::move(weight), std::move(scales), std::move(zeros), std::move(packing)},
      std::move(bias),
      {std::move(plan_rows), std::move(sources), std::move(offsets)}};
  return Run(given, allow_tf32, extra...);
}

Tensor linear_forward(const LinearTensors& given, bool allow_tf32) {
  const Linear own(given, allow_tf32);
  const Output out =
      own.call.empty(std::array{own.rows.rows, given.weight.data.size(1)}, dtype_of(given.rows));
  grouped_linear(own.call.device(), own.rows, own.plan, own.linear, out.matrix, own.scratch);
  return out.tensor;
}

std::vector<Tensor> linear_backward(const LinearTensors& given, bool allow_tf32, const Tensor& grad,
                                    int64_t wanted) {
  Linear own(given, allow_tf32);
  Gradients made(own.call, wanted);
  const std::optional<Matrix> grad_rows = made.like(given.rows);
  LinearGradients grad_linear = made.like(given.weight, own.linear);
  grad_linear.bias = made.like(given.bias);
  grouped_linear_backward(own.call.device(), own.call.floats("grad", grad), own.rows, own.plan,
                          own.linear, grad_rows, grad_linear, own.scratch);
  return made.tensors;
}

void linear_check(const LinearTensors& given, bool, bool autocasts) {
  check_linear(given, autocasts);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library,
         {{"expert_mlp_inference", "(" TOKENYARD_LAYER_SCHEMA ", ScalarType? autocast) -> Tensor",
           boxed<layer_op<infer, std::optional<ScalarType>>>},
          {"expert_mlp", "(" TOKENYARD_LAYER_SCHEMA ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
           boxed<layer_op<train>>},
          {"expert_mlp_backward",
           "(" TOKENYARD_LAYER_SCHEMA ", Tensor grad, Tensor saved, int wanted) -> Tensor[]",
           boxed<layer_op<backward, Tensor, Tensor, int64_t>>},
          {"check_layer", "(" TOKENYARD_LAYER_SCHEMA ", bool is_fused, bool autocasts) -> ()",
           boxed<layer_op<check, bool, bool>>},
          {"layer_path",
           "(int gpu, ScalarType dtype, int num_experts, int hidden, int width, bool is_packed, "
           "bool is_transposed) -> (int, bool)",
           boxed<layer_path_op>},
          {"grouped_linear", "(" TOKENYARD_LINEAR_SCHEMA ") -> Tensor",
           boxed<linear_op<linear_forward>>},
          {"grouped_linear_backward",
           "(" TOKENYARD_LINEAR_SCHEMA ", Tensor grad, int wanted) -> Tensor[]",
           boxed<linear_op<linear_backward, Tensor, int64_t>>},
          {"check_linear", "(" TOKENYARD_LINEAR_SCHEMA ", bool autocasts) -> ()",
           boxed<linear_op<linear_check, bool>>}});
}

}  // namespace tokenyard::binding
