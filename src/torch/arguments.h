// These records are the arguments of the expert layer's operators. Each lists its fields once, in
// visit(), from which come the operator's flat schema and its unboxing.
#pragma once

#include "call.h"
#include "operators.h"

namespace tokenyard::binding {

/// A weight is `[E, out, in]` floats, or the parts of a QuantizedWeight, whose codes it then is.
/// An offloaded weight is a ticket of its shape, by whose address its cache is found.
struct WeightArguments {
  Tensor weight;
  OptionalTensor scales;
  OptionalTensor zeros;
  OptionalTensor row_scales;
  /// These are the format, and the block's outputs and inputs. A ticket has one number here.
  std::vector<int64_t> packing;

  void visit(auto&& field) {
    field("weight", weight), field("scales", scales), field("zeros", zeros),
        field("row_scales", row_scales), field("packing", packing);
  }

  [[nodiscard]] bool is_packed() const { return scales.has_value(); }
  [[nodiscard]] bool is_offloaded() const { return packing.size() == 1; }
  /// This says whether `weight` holds the values themselves.
  [[nodiscard]] bool is_plain() const { return !is_packed() && !is_offloaded(); }
  /// This is the shape of its values.
  [[nodiscard]] std::vector<int64_t> shape() const;
  /// The weight must be packed.
  QuantizedWeight view(Call& call, Name name) const;
};

struct LinearArguments : WeightArguments {
  OptionalTensor bias;
  OptionalTensor lora_a;
  OptionalTensor lora_b;
  double lora_scale = 1;

  void visit(auto&& field) {
    WeightArguments::visit(field);
    field("bias", bias), field("lora_a", lora_a), field("lora_b", lora_b),
        field("lora_scale", lora_scale);
  }
};

struct PlanArguments {
  OptionalTensor rows;
  OptionalTensor sources;
  OptionalTensor offsets;

  void visit(auto&& field) {
    field("plan_rows", rows), field("sources", sources), field("offsets", offsets);
  }
};

struct ActivationArguments {
  int64_t kind = 0;
  int64_t layout = 0;
  double alpha = 1;
  double limit = 0;
  double up_offset = 0;

  void visit(auto&& field) {
    field("kind", kind), field("layout", layout), field("alpha", alpha), field("limit", limit),
        field("up_offset", up_offset);
  }

  /// The core refuses an unknown kind or layout.
  [[nodiscard]] Activation view() const {
    const auto code = [](int64_t value) { return value < 0 || value > 255 ? 255 : value; };
    return {static_cast<Activation::Kind>(code(kind)),
            static_cast<Activation::Layout>(code(layout)), alpha, limit, up_offset};
  }
};

/// The routing is ids, a plan, or ids together with their plan.
struct LayerArguments {
  Tensor x;
  Tensor weights;
  OptionalTensor add;
  OptionalTensor ids;
  PlanArguments plan;
  LinearArguments up;
  LinearArguments down;
  ActivationArguments activation;
  bool allow_tf32 = false;
  bool allow_fp8 = false;

  void visit(auto&& field) {
    field("x", x), field("weights", weights), field("add", add), field("ids", ids),
        plan.visit(field);
    up.visit([&](Name name, auto& value) { field(name, value, "up_"); });
    down.visit([&](Name name, auto& value) { field(name, value, "down_"); });
    activation.visit(field), field("allow_tf32", allow_tf32), field("allow_fp8", allow_fp8);
  }
};

struct GroupedLinearArguments {
  Tensor rows;
  PlanArguments plan;
  LinearArguments linear;
  bool allow_tf32 = false;

  void visit(auto&& field) {
    field("rows", rows), plan.visit(field), linear.visit(field), field("allow_tf32", allow_tf32);
  }
};

/// This opens a schema with the record. With `is_written`, the operator fills its tensors.
template <class Record>
std::string schema_of(bool is_written = false) {
  std::string text = "(";
  Record().visit([&]<class T>(Name name, T&, Name prefix = "") {
    constexpr bool kIsOptional = std::is_same_v<T, OptionalTensor>;
    const std::string own = std::string(prefix) + std::string(name);
    const std::string tensor = is_written ? std::string("Tensor(").append(own) + "!)" : "Tensor";
    text += kIsOptional || std::is_same_v<T, Tensor> ? tensor + (kIsOptional ? "?" : "")
            : std::is_same_v<T, double>              ? "float"
            : std::is_same_v<T, bool>                ? "bool"
            : std::is_same_v<T, int64_t>             ? "int"
                                                     : "int[]";
    text.append(" ").append(own).append(", ");
  });
  return text.substr(0, text.size() - 2);
}

template <class Results, class Record, class... Extra>
void call_unboxed(Results (*run)(Record&, Extra...), StableIValue* stack) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  const StableIValue* next = stack;
  Record record;
  const auto take = [&]<class T>(Name, T& field, Name = "") { field = to<T>(*next++); };
  record.visit(take);
  std::tuple<std::decay_t<Extra>...> extra;
  std::apply([&](auto&... values) { (take("", values), ...); }, extra);
  std::apply([&](const auto&... results) { ((*stack++ = from(results)), ...); },
             std::apply([&](const auto&... values) { return run(record, values...); }, extra));
}

/// This defines an operator that calls Run(record, extra arguments), which returns a tuple.
template <auto Run, class Record>
Operator record_operator(const char* name, const std::string& rest, bool is_written = false) {
  return {name, schema_of<Record>(is_written) + rest, [](StableIValue* stack, uint64_t, uint64_t) {
            with_named_errors([&] { call_unboxed(Run, stack); });
          }};
}

}  // namespace tokenyard::binding
