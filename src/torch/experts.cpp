// `expert_mlp` is one operator each way. `explain` runs the same code, and launches nothing.
#include "core/experts/call.h"
#include "linear.h"
#include "plans.h"

namespace tokenyard::binding {
namespace {

using detail::LayerCall;

/// This chooses for a layer of dense weights from its shapes alone.
detail::Choice choose_dense(const detail::Machine& machine, DType dtype, Shape w_down,
                            bool is_transposed, const detail::Batch& batch) {
  const auto linear = [&](int64_t outputs, int64_t inputs) {
    const detail::Linear plain{.weight = {nullptr, dtype, outputs, inputs}};
    return is_transposed ? detail::Linear{.weight = {nullptr, dtype, inputs, outputs}}.adjoint()
                         : plain;
  };
  return choose({linear(2 * w_down[2], w_down[1]), linear(w_down[1], w_down[2]),
                 static_cast<int32_t>(w_down[0])},
                batch, machine);
}

/// This converts the tensors that meet in a GEMM. A batch that is streamed leaves float32 weights
/// as they are, since converting them all would take far longer than reading the few that it needs.
void apply_autocast(const Call& call, LayerArguments& given, ScalarType dtype, bool trains) {
  const Tensor& w_down = given.down.weight;
  const detail::Batch batch{
      {nullptr, DType::kFloat32, given.weights.numel(), 0}, 1, given.ids.has_value(), {}, trains};
  if (given.up.weight.scalar_type() == ScalarType::Float &&
      w_down.scalar_type() == ScalarType::Float &&
      choose_dense(detail::machine_of(call.device()), DType::kFloat32, shape_of(w_down),
                   w_down.stride(2) != 1, batch)
              .path == detail::Path::kStream) {
    dtype = ScalarType::Float;
  }
  given.allow_tf32 = false;
  given.x = call.converted(given.x, dtype);
  for (LinearArguments* linear : {&given.up, &given.down}) {
    if (linear->is_plain()) linear->weight = call.converted(linear->weight, dtype);
    if (linear->bias) linear->bias = call.converted(*linear->bias, dtype);
  }
}

std::span<std::byte> bytes_of(const ConstMatrix& dense) {
  return {static_cast<std::byte*>(const_cast<void*>(dense.data)),
          static_cast<size_t>(dense.rows * dense.cols * detail::size_of(dense.dtype))};
}

/// This is one call of the layer. It checks the tensors, converts them for autocast, and chooses.
class LayerViews {
 public:
  LayerViews(LayerArguments& given, bool trains, std::optional<ScalarType> autocast = {},
             std::string* log = nullptr)
      : call("expert_mlp", "x", (check_layer(given, autocast.has_value()), given.x),
             log != nullptr),
        given_(given),
        own_(prepare(trains, autocast, log)) {}

  Tensor forward(std::optional<std::span<std::byte>> saved = std::nullopt) {
    const Scratch scratch = call.scratch(own_.forward_scratch_bytes());
    const Output out = call.empty(shape_of(given_.x), dtype_of(given_.x));
    const auto add = given_.add ? std::optional(call.floats("add", *given_.add)) : std::nullopt;
    own_.forward({call.floats("weights", given_.weights),
                  out.matrix,
                  given_.ids ? call.integers("routing", *given_.ids) : ConstMatrix(),
                  plan_of(call, given_.plan),
                  {add, saved}},
                 scratch);
    return out.tensor;
  }

  [[nodiscard]] Output new_saved() const {
    return call.empty(std::array{own_.batch.num_rows(), saved_columns(own_.layer)},
                      dtype_of(given_.x));
  }

  std::vector<Tensor> backward(const ConstMatrix& grad, const ConstMatrix& saved,
                               const std::vector<int64_t>& wanted) {
    if (saved.stride != saved.cols && saved.rows > 1) call.fail("the saved rows must be dense");
    Gradients made(call, given_, wanted);
    const ExpertGradients out{made.of(given_.x), made.of(given_.weights),
                              made.of(given_.up, experts_.up), made.of(given_.down, experts_.down)};
    own_.backward({grad, call.floats("weights", given_.weights), plan_of(call, given_.plan),
                   bytes_of(saved), out},
                  call.scratch(own_.backward_scratch_bytes()));
    return made.tensors;
  }

  [[nodiscard]] const detail::Choice& choice() const { return own_.choice; }

  Call call;

 private:
  /// Backward needs the plan, so a call that trains makes its arrays as tensors.
  LayerCall prepare(bool trains, std::optional<ScalarType> autocast, std::string* log) {
    if (autocast) apply_autocast(call, given_, *autocast, trains);
    const ConstMatrix x = call.floats("x", given_.x);
    experts_ = {given_.up.weight.size(0),
                linear_of(call, "w_up", given_.up, x.dtype, given_.allow_tf32),
                linear_of(call, "w_down", given_.down, x.dtype, given_.allow_tf32),
                given_.activation.view(), given_.allow_fp8};
    if (trains && given_.ids && !given_.plan.sources) {
      const auto [rows, sources, counts, offsets, demand] =
          plan_ids(call, *given_.ids, call.integers("routing", *given_.ids), experts_.count, {});
      if (log != nullptr) *log += "plan\n";
      given_.plan = {rows, sources, offsets};
    }
    const OptionalTensor& sources = given_.plan.sources;
    return {{call.device(), log},
            experts_,
            {x, shape_of(given_.weights).back(), given_.ids.has_value(),
             sources ? std::optional(sources->size(0)) : std::nullopt, trains}};
  }

  LayerArguments& given_;
  Experts experts_;
  LayerCall own_;
};

std::tuple<Tensor> infer(LayerArguments& given, std::optional<ScalarType> autocast) {
  const ScalarType dtype = given.x.scalar_type();
  LayerViews layer(given, false, autocast);
  return layer.call.converted(layer.forward(), dtype);
}

/// This returns the result, what is saved, and the plan's arrays, which are empty if one was given.
std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> train(LayerArguments& given) {
  const bool had_plan = given.plan.sources.has_value();
  LayerViews layer(given, true);
  const Output saved = layer.new_saved();
  const auto made = [&](const OptionalTensor& array) {
    return array && !had_plan
               ? *array
               : layer.call.empty(std::array{int64_t{0}}, aoti_torch_dtype_int32()).tensor;
  };
  return {layer.forward(bytes_of(saved.matrix)), saved.tensor, made(given.plan.rows),
          made(given.plan.sources), made(given.plan.offsets)};
}

std::tuple<std::vector<Tensor>> backward(LayerArguments& given, const Tensor& grad,
                                         const Tensor& saved, const std::vector<int64_t>& wanted) {
  LayerViews layer(given, true);
  return layer.backward(layer.call.floats("grad", grad), layer.call.floats("the saved rows", saved),
                        wanted);
}

std::tuple<std::string> explain(LayerArguments& given, std::optional<ScalarType> autocast,
                                bool trains, const std::vector<int64_t>& wanted) {
  std::string log;
  LayerViews layer(given, trains, autocast, &log);
  const Output saved = layer.new_saved();
  layer.forward(trains ? std::optional(bytes_of(saved.matrix)) : std::nullopt);
  if (!wanted.empty()) {
    log += "The backward pass follows.\n";
    layer.backward(layer.call.empty(shape_of(given.x), dtype_of(given.x)).matrix, saved.matrix,
                   wanted);
  }
  if (const Name obstacle = layer.choice().fp8_obstacle; !obstacle.empty())
    log += detail::message("FP8 products are ruled out", obstacle);
  const Name obstacle = layer.choice().obstacle;
  return (obstacle.empty() ? "The layer streams its weights."
                           : "The layer runs GEMMs, as " + std::string(obstacle) + ".") +
         ("\n" + log);
}

std::tuple<> check(LayerArguments& given, bool autocasts, bool is_fused) {
  check_layer(given, autocasts, is_fused);
  return {};
}

/// This says whether dense weights of these shapes take PyTorch's GEMM, and up to how many slots
/// they are streamed instead. A compiled graph needs that before it has any tensor.
std::tuple<bool, int64_t> torch_gemm_op(int64_t gpu, ScalarType dtype,
                                        const std::vector<int64_t>& w_down, bool is_transposed) {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (gpu >= 0) guard.emplace(static_cast<int32_t>(gpu));
  detail::Machine machine = detail::machine_of(gpu >= 0 ? Device(Cuda{}) : Cpu{});
  machine.has_torch = true;
  const detail::Choice choice =
      choose_dense(machine, library_dtype(dtype_of(dtype)), w_down, is_transposed, {});
  return {choice.path == detail::Path::kTorchGemm, choice.most_streamed_slots};
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  using Record = LayerArguments;
  define(
      library,
      {record_operator<infer, Record>("expert_mlp_inference", ", ScalarType? autocast) -> Tensor"),
       record_operator<train, Record>("expert_mlp",
                                      ") -> (Tensor, Tensor, Tensor, Tensor, Tensor)"),
       record_operator<backward, Record>("expert_mlp_backward",
                                         ", Tensor grad, Tensor saved, int[] wanted) -> Tensor[]"),
       record_operator<explain, Record>(
           "explain", ", ScalarType? autocast, bool trains, int[] wanted) -> str"),
       record_operator<check, Record>("check_layer", ", bool autocasts, bool is_fused) -> ()"),
       {"torch_gemm",
        "(int gpu, ScalarType dtype, int[] w_down, bool is_transposed) -> (bool, int)",
        boxed<torch_gemm_op>}});
}

}  // namespace tokenyard::binding
