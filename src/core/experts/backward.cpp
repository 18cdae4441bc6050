// The backward pass runs only the products that the wanted gradients need.
#include "core/experts/adapter.h"

namespace tokenyard::detail {
namespace {

bool sums_over_rows(const LinearGradients& out) { return out.weight || out.lora_a || out.lora_b; }

/// The constructor lays out the scratch.
class Backward {
 public:
  Backward(Arena& arena, const LayerCall& call)
      : call_(call),
        gemms_(arena, call),
        up_(arena, gemms_, call.layer.up, true),
        down_(arena, gemms_, call.layer.down, true) {
    const Layer& layer = call.layer;
    const DType dtype = layer.dtype();
    const int64_t rows = call.batch.num_rows();
    grad_pre_ = arena.matrix(dtype, rows, layer.up.outputs());
    void* shared = arena.matrix(dtype, rows, greater(layer.width(), layer.hidden())).data;
    weighted_ = {shared, dtype, rows, layer.width()};
    grad_rows_ = {shared, dtype, rows, layer.hidden()};
    dots_ = arena.matrix(sum_dtype(dtype), rows, ceil_div(layer.width(), kDotColumns));
    const int64_t widest = greater(layer.up.outputs(), layer.hidden());
    tile_sums_ = gemms_.tile_sums(arena, widest);
    if (!call.choice.has_fp8_products()) return;
    spare_ = arena.matrix(DType::kByte, rows, RoundedRows::bytes_per_row(widest));
    rounded_grad_pre_ = RoundedRows::in(spare_, rows, layer.up.outputs());
    grad_activated_ = arena.matrix(dtype, rows, layer.width());
  }

  void run(const BackwardArguments& given, const ExpertGradients& out) const {
    const Layer& layer = call_.layer;
    const ConstMatrix& x = call_.batch.x;
    const ConstMatrix& grad = given.grad;
    const RowMap row_map = checked_row_map(LayerCall::kCheck, given.plan, layer.num_experts);
    const Saved saved = call_.checked_saved(given.saved);
    const bool passes_activation = out.x || out.weights || sums_over_rows(out.up) || out.up.bias;
    const Lease lease = call_.launch.fetch(layer.cached, demand_of(given.plan, true));
    gemms_.schedule(row_map, given.plan, given.weights,
                    sums_over_rows(out.up) || sums_over_rows(out.down));
    up_.prepare();
    down_.prepare();

    if (passes_activation || out.down.lora_a) down_.project_gradient({grad, true});
    Matrix dots = dots_;
    if (passes_activation || sums_over_rows(out.down)) {
      dots.cols =
          differentiate(down_.backward({.epilogue = Epilogue::kActivateBackward,
                                        .rows = grad,
                                        .gathers = true,
                                        .linear = layer.down.adjoint(),
                                        .out = sums_over_rows(out.down) ? weighted_ : Matrix(),
                                        .spare = spare_,
                                        .activation = layer.activation,
                                        .pre = saved.pre,
                                        .grad_pre = grad_pre_,
                                        .dots = dots_,
                                        .skips_product = !passes_activation}),
                        out.up);
    }
    if (out.weights && call_.batch.num_slots() > 0) {
      const RoutingGradientJob job{gemms_.tiles, row_map,         dots,
                                   grad,         layer.down.bias, *out.weights};
      call_.launch("routing weights' gradient",
                   [&](const auto& on) { backend::routing_gradient(on, job); });
    }
    gemms_.weight_gradient(layer.down, out.down, grad, false, weighted_);
    gemms_.bias_gradient(out.down, {grad, true}, true, tile_sums_);
    down_.gradient_of_a({weighted_}, out.down);
    if (out.down.lora_b) down_.project_inputs({weighted_}, down_.low_inputs);
    down_.gradient_of_b({grad, true}, down_.low_inputs, out.down);

    gemms_.weight_gradient(layer.up, out.up, x, true, grad_pre_);
    gemms_.bias_gradient(out.up, {grad_pre_}, false, tile_sums_);
    if (out.x || out.up.lora_a) up_.project_gradient({grad_pre_});
    up_.gradient_of_b({grad_pre_}, saved.low, out.up);
    up_.gradient_of_a({x, true}, out.up);
    if (!out.x) return;
    gemms_.run("dX",
               up_.backward({.epilogue = Epilogue::kLinear,
                             .rows = grad_pre_,
                             .linear = layer.up.adjoint(),
                             .out = grad_rows_,
                             .rounded_rows = rounded_grad_pre_}),
               call_.choice.up);
    call_.reduce({.rows = grad_rows_, .out = *out.x}, row_map);
  }

 private:
  /// This runs dA with its epilogue, and returns how many `dots` each row has.
  [[nodiscard]] int64_t differentiate(GemmJob job, const LinearGradients& up) const {
    if (!call_.choice.has_fp8_products() || job.skips_product) {
      gemms_.run("dA", job, call_.choice.down);
      return dots_.cols;
    }
    // The next product's blocks span several warps of this one, so a second pass rounds them.
    GemmJob product = job;
    product.epilogue = Epilogue::kLinear, product.out = grad_activated_;
    gemms_.run("dA", product, call_.choice.down);
    job.rows = grad_activated_, job.linear = call_.layer.up.adjoint();
    job.rounded_out = rounded_grad_pre_;
    if (!sums_over_rows(up) && !up.bias && call_.layer.up.lora.a.rows == 0) job.grad_pre = {};
    gemms_.round_rows("the activation's gradient, rounded to FP8", job);
    return rounded_grad_pre_.scales.cols;
  }

  const LayerCall& call_;
  Gemms gemms_;
  Adapter up_;
  Adapter down_;
  Matrix grad_pre_;
  /// These two share memory, as the first is used up before the second is made.
  Matrix weighted_;
  Matrix grad_rows_;
  Matrix dots_;
  Matrix tile_sums_;
  /// Only FP8 products have these. Both round their rows into `spare_`.
  Matrix spare_;
  RoundedRows rounded_grad_pre_;
  Matrix grad_activated_;
};

}  // namespace

size_t LayerCall::backward_scratch_bytes() const { return layout_bytes<Backward>(*this); }

void LayerCall::backward(const BackwardArguments& arguments, Scratch scratch) const {
  const ConstMatrix& x = batch.x;
  ExpertGradients out = arguments.out;
  check_tokens(arguments.weights, arguments.plan.num_tokens);
  kCheck.dtype("grad", arguments.grad, x.dtype);
  kCheck.shape("grad", arguments.grad, x.rows, x.cols, "like x");
  if (out.x) kCheck.result("out.x", *out.x, x.dtype, x.rows, x.cols, "like x");
  if (out.weights) {
    kCheck.floats("out.weights", *out.weights);
    kCheck.result("out.weights", *out.weights, out.weights->dtype, x.rows, batch.k, "one per slot");
  }
  out.up = checked_gradients(kCheck, "out.up", out.up, layer.up, layer.num_experts);
  out.down = checked_gradients(kCheck, "out.down", out.down, layer.down, layer.num_experts);
  Arena arena = kCheck.scratch(scratch, backward_scratch_bytes());
  Backward(arena, *this).run(arguments, out);
}

}  // namespace tokenyard::detail
