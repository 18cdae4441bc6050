// The forward pass either streams the weights, or plans the rows and runs two GEMMs. Each way is a
// class whose constructor lays out its scratch.
#include "core/experts/adapter.h"

namespace tokenyard::detail {
namespace {

class StreamForward {
 public:
  StreamForward(Arena& arena, const LayerCall& call) : call_(call) {
    const Layer& layer = call.layer;
    const int64_t slots = call.batch.num_slots();
    const int32_t team = call.choice.team;
    const int64_t groups = most_groups(slots, layer.num_experts, team);
    const bool is_wide = team == kWideTeamGroups;
    const auto inputs = [&](int64_t count, int64_t cols) {
      Matrix padded =
          arena.matrix(layer.dtype(), count, round_up(cols, is_wide ? TeamOrder::kSize : 1));
      padded.cols = cols;
      return padded;
    };
    rows_ = arena.take<int32_t>(slots);
    counts_ = arena.take<int32_t>(layer.num_experts);
    groups_ = arena.take<SlotGroup>(groups);
    activated_ = inputs(slots, layer.width());
    results_ = arena.matrix(layer.dtype(), slots, layer.hidden());
    low_up_ = arena.take<float>(slots * layer.up.lora.a.rows);
    low_down_ = arena.take<float>(slots * layer.down.lora.a.rows);
    if (!is_wide) return;
    wide_ = {inputs(call.batch.x.rows, layer.hidden()),
             {layer.down.packed.codes_per_byte},
             arena.take<uint32_t>(2),
             arena.take<uint32_t>(groups / team)};
  }

  void run(const ForwardArguments& given) const {
    const auto& [launch, layer, batch, choice] = call_;
    const auto k = static_cast<int32_t>(batch.k);
    const StreamJob up{.in = batch.x,
                       .slots_per_row = k,
                       .ids = given.ids,
                       .num_experts = layer.num_experts,
                       .linear = layer.up,
                       .activation = layer.activation,
                       .weights = given.weights,
                       .out = activated_,
                       .is_first = true,
                       .rows = rows_,
                       .groups = groups_,
                       .team = choice.team,
                       .counts = counts_,
                       .wide = wide_,
                       .low = low_up_};
    StreamJob down = up;
    down.in = activated_;
    down.slots_per_row = 1;
    down.linear = layer.down;
    down.activation.layout = Activation::Layout::kUngated;
    down.out = results_;
    down.is_first = false;
    down.low = low_down_;
    const Lease lease = launch.fetch(layer.cached, {batch.num_slots(), given.ids});
    if (results_.rows * results_.cols > 0) {
      multiply("up", up, call_.choice.up);
      multiply("down", down, call_.choice.down);
    }
    call_.reduce(
        {.rows = results_, .add = given.options.add.value_or(ConstMatrix()), .out = given.out},
        {rows_, nullptr, static_cast<int32_t>(batch.x.rows), k, up.num_slots()});
  }

 private:
  void multiply(std::string_view name, const StreamJob& job, const Product& product) const {
    call_.launch(name, [&](const auto& on) { backend::stream(on, job, product.kernel); }, &product);
  }

  const LayerCall& call_;
  int32_t* rows_;
  int32_t* counts_;
  SlotGroup* groups_;
  Matrix activated_;
  Matrix results_;
  /// Each product has its own, as the second may start before the first has ended.
  float* low_up_;
  float* low_down_;
  WideTeamScratch wide_;
};

class GemmForward {
 public:
  GemmForward(Arena& arena, const LayerCall& call)
      : call_(call),
        activated_(arena.matrix(call.layer.dtype(), call.batch.num_rows(), call.layer.width())),
        results_(arena.matrix(call.layer.dtype(), call.batch.num_rows(), call.layer.hidden())),
        gemms_(arena, call),
        up_(arena, gemms_, call.layer.up, false),
        down_(arena, gemms_, call.layer.down, false, call.choice.activation_order) {
    if (call.choice.has_fp8_products()) {
      // A LoRA reads the activations as they are, so it needs them both ways.
      const int64_t row_bytes = RoundedRows::bytes_per_row(activated_.cols);
      rounded_ = RoundedRows::in(
          writes_activated() ? arena.matrix(DType::kByte, activated_.rows, row_bytes) : activated_,
          activated_.rows, activated_.cols);
    }
    if (call.batch.plan_rows) return;
    const auto array = [&](int64_t size) { return std::span(arena.take<int32_t>(size), size); };
    const auto& [launch, layer, batch, choice] = call;
    const int64_t experts = layer.num_experts;
    plan_ = {batch.x.rows,
             batch.k,
             array(batch.num_slots()),
             array(batch.num_slots()),
             array(experts),
             array(experts + 1),
             array(experts)};
    const size_t bytes = plan_scratch_bytes(launch.device, batch.x.rows, batch.k, experts);
    plan_scratch_ = {arena.take<std::byte>(static_cast<int64_t>(bytes)), bytes};
  }

  void run(const ForwardArguments& given) const {
    const Layer& layer = call_.layer;
    const Plan& planned = call_.batch.plan_rows ? given.plan : plan_;
    const RowMap row_map = checked_row_map(LayerCall::kCheck, planned, layer.num_experts);
    const auto& [add, memory] = given.options;
    const Saved saved = memory ? call_.checked_saved(*memory) : Saved{up_.low_inputs, {}};
    if (!call_.batch.plan_rows) {
      call_.launch("plan", [&](const auto& on) {
        plan(on, given.ids, layer.num_experts, plan_, plan_scratch_);
      });
    }
    const Lease lease = call_.launch.fetch(layer.cached, demand_of(planned));
    gemms_.schedule(row_map, planned, given.weights, false);
    up_.prepare();
    down_.prepare();
    gemms_.run("up",
               up_.forward({.epilogue = Epilogue::kActivate,
                            .rows = call_.batch.x,
                            .gathers = true,
                            .linear = layer.up,
                            .out = writes_activated() ? activated_ : Matrix(),
                            .out_order = call_.choice.activation_order,
                            .spare = results_,
                            .rounded_out = rounded_,
                            .activation = layer.activation,
                            .pre = saved.pre},
                           saved.low),
               call_.choice.up);
    gemms_.run("down",
               down_.forward({.epilogue = Epilogue::kLinear,
                              .rows = activated_,
                              .linear = layer.down,
                              .out = results_,
                              .rows_order = call_.choice.activation_order,
                              .spare = activated_,
                              .rounded_rows = rounded_,
                              .is_weighted = true},
                             down_.low_inputs),
               call_.choice.down);
    call_.reduce({.rows = results_, .add = add.value_or(ConstMatrix()), .out = given.out}, row_map);
  }

 private:
  [[nodiscard]] bool writes_activated() const {
    return !call_.choice.has_fp8_products() || call_.layer.down.lora.a.rows > 0;
  }

  const LayerCall& call_;
  Matrix activated_;
  RoundedRows rounded_;
  Matrix results_;
  Gemms gemms_;
  Adapter up_;
  Adapter down_;
  /// These two serve a call that has only ids.
  Plan plan_;
  Scratch plan_scratch_;
};

}  // namespace

size_t LayerCall::forward_scratch_bytes() const {
  return choice.path == Path::kStream ? layout_bytes<StreamForward>(*this)
                                      : layout_bytes<GemmForward>(*this);
}

void LayerCall::forward(const ForwardArguments& arguments, Scratch scratch) const {
  const ConstMatrix& x = batch.x;
  if (batch.has_ids)
    kCheck.integers("expert_ids", arguments.ids, x.rows, batch.k, "one row per token");
  check_tokens(arguments.weights, batch.plan_rows ? arguments.plan.num_tokens : x.rows);
  kCheck.result("out", arguments.out, x.dtype, x.rows, x.cols, "like x");
  if (const auto& add = arguments.options.add) kCheck.floats("add", *add, x.rows, x.cols, "like x");
  Arena arena = kCheck.scratch(scratch, forward_scratch_bytes());
  choice.path == Path::kStream ? StreamForward(arena, *this).run(arguments)
                               : GemmForward(arena, *this).run(arguments);
}

}  // namespace tokenyard::detail
