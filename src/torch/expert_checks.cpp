#include "expert_checks.h"

#include <algorithm>
#include <array>
#include <string>

namespace tokenyard::binding {
namespace {

struct Named {
  Name name;
  const Tensor& tensor;
  /// That of a packed weight's values.
  std::optional<std::vector<int64_t>> packed_shape;

  Named(Name called, const Tensor& value) : name(called), tensor(value) {}
  Named(Name called, const WeightTensors& weight) : name(called), tensor(weight.data) {
    if (weight.is_packed()) packed_shape = weight.shape();
  }

  [[nodiscard]] Shape shape() const {
    return packed_shape ? Shape(*packed_shape) : shape_of(tensor);
  }
};

std::string dtype_name(const Tensor& tensor) {
  constexpr std::array kNames = {"", "int32", "int64", "float16", "bfloat16", "float32", "float64"};
  const DType type = library_dtype(dtype_of(tensor));
  return type == DType::kByte ? torch::headeronly::toString(tensor.scalar_type())
                              : std::string("torch.") + kNames.at(static_cast<size_t>(type));
}

class Checker {
 public:
  Checker(Name op, Named lead, bool may_mix_dtypes)
      : op_(op), lead_(std::move(lead)), may_mix_dtypes_(may_mix_dtypes) {
    if (!has_floats(lead_.tensor)) {
      fail(lead_.name, " has dtype ", dtype_name(lead_.tensor),
           ", but must be a float of 16 to 64 bits");
    }
  }

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw std::invalid_argument(detail::message(op_, parts...));
  }

  void beside(const Named& value) const {
    if (device_of(value.tensor) == device_of(lead_.tensor)) return;
    fail(value.name, " is on ", device_name(device_of(value.tensor)), ", but ", lead_.name,
         " is on ", device_name(device_of(lead_.tensor)));
  }

  /// For a tensor that meets the first in a GEMM.
  void operand(const Named& value) const {
    beside(value);
    if (value.packed_shape) return;
    if (may_mix_dtypes_ ? has_floats(value.tensor)
                        : dtype_of(value.tensor) == dtype_of(lead_.tensor))
      return;
    fail(value.name, " has dtype ", dtype_name(value.tensor), ", but ", lead_.name, " has ",
         dtype_name(lead_.tensor));
  }

  /// Returns its shape, whose three sizes `sizes` names.
  [[nodiscard]] Shape stack(const Named& value, Name sizes) const {
    const Shape shape = value.shape();
    if (shape.size() != 3) fail(value.name, " has shape ", shape, ", but must be ", sizes);
    operand(value);
    return shape;
  }

  void like(const Named& value, Shape expected, const Named& other) const {
    if (!std::ranges::equal(value.shape(), expected)) {
      fail(value.name, " has shape ", value.shape(), ", but must be ", expected, " to match ",
           other.name, " ", other.shape());
    }
    beside(value);
  }

  void bias(Name name, const OptionalTensor& value, const Named& weight) const {
    if (!value) return;
    operand({name, *value});
    like({name, *value}, weight.shape().first(2), weight);
  }

  /// The factors have any float dtype, and `a` gives the rank.
  void lora(Name a_name, Name b_name, const LoraTensors& given, const Named& weight) const {
    if (!given.a && !given.b) return;
    if (!given.a || !given.b) fail(given.a ? b_name : a_name, " is None, but must be a tensor");
    const Named a{a_name, *given.a};
    const Named b{b_name, *given.b};
    if (a.shape().size() != 3) fail(a_name, " has shape ", a.shape(), ", but must be [E, r, in]");
    const Shape shape = weight.shape();
    like(a, std::array{shape[0], a.shape()[1], shape[2]}, weight);
    const bool has_other_rank = b.shape().size() == 3 && b.shape()[1] == shape[1];
    like(b, std::array{shape[0], shape[1], a.shape()[1]}, has_other_rank ? a : weight);
    floats_like(a, a);
    floats_like(b, b);
  }

  void floats_like(const Named& value, const Named& other) const {
    like(value, other.shape(), other);
    if (!has_floats(value.tensor))
      fail(value.name, " has dtype ", dtype_name(value.tensor), ", but must be a float");
  }

  void plan(const Routing& routing, const Named& weight) const {
    if (!routing.sources || !routing.offsets) fail("the plan lacks its sources or its offsets");
    like({"plan.offsets", *routing.offsets}, std::array{weight.shape()[0] + 1}, weight);
    if (routing.sources->dim() != 1)
      fail("plan.sources has shape ", shape_of(*routing.sources), ", but must have 1 dimension");
    for (const Named& array :
         {Named{"plan.rows", routing.slots}, Named{"plan.sources", *routing.sources},
          Named{"plan.offsets", *routing.offsets}}) {
      beside(array);
      if (library_dtype(dtype_of(array.tensor)) != DType::kInt32)
        fail(array.name, " has dtype ", dtype_name(array.tensor), ", but must be int32");
    }
  }

 private:
  Name op_;
  Named lead_;
  bool may_mix_dtypes_;
};

void check_experts(const Checker& check, const LayerTensors& given,
                   const std::optional<Activation>& activation) {
  const Named w_up{"w_up", given.w_up};
  const Named w_down{"w_down", given.w_down};
  const Shape up = check.stack(w_up, "[E, 2I, H]");
  const Shape down = check.stack(w_down, "[E, H, I]");
  if (activation) {
    constexpr std::array kLayouts = {"halves", "interleaved", "ungated"};
    const int64_t outputs = down[2] * (activation->layout == Activation::Layout::kUngated ? 1 : 2);
    if (up[1] != outputs) {
      check.fail("w_up has shape ", up, ", but the layout '",
                 kLayouts.at(static_cast<size_t>(activation->layout)), "' and w_down ", down,
                 " make it ", std::array{up[0], outputs, up[2]});
    }
  }
  if (up[0] == 0 || down[2] == 0)
    check.fail("w_down has shape ", down, ", but E and I must be at least 1");
  check.like(w_down, std::array{up[0], up[2], down[2]}, w_up);
  const Shape x = shape_of(given.x);
  if (x.empty() || x.back() != up[2])
    check.like({"x", given.x}, x.empty() ? std::vector{up[2]} : with_last(x, up[2]), w_up);
  check.bias("b_up", given.b_up, w_up);
  check.bias("b_down", given.b_down, w_down);
  check.lora("lora_up.a", "lora_up.b", given.lora_up, w_up);
  check.lora("lora_down.a", "lora_down.b", given.lora_down, w_down);
}

}  // namespace

void check_layer(const LayerTensors& given, const std::optional<Activation>& activation,
                 bool may_mix_dtypes) {
  const Named x{"x", given.x};
  const Named routing{"routing", given.routing.slots};
  const Checker check("expert_mlp", x, may_mix_dtypes);
  check_experts(check, given, activation);
  const Shape slots = shape_of(routing.tensor);
  if (slots.empty() || !have_same_tokens(given.x, routing.tensor))
    check.fail("x has shape ", shape_of(given.x), ", but routing has ", slots, " slots");
  check.beside(routing);
  if (given.routing.sources || given.routing.offsets) {
    check.plan(given.routing, {"w_up", given.w_up});
  } else if (!has_integers(routing.tensor)) {
    check.fail("routing has dtype ", dtype_name(routing.tensor), ", but must be int32 or int64");
  }
  check.floats_like({"weights", given.weights}, routing);
  if (given.add) check.floats_like({"add", *given.add}, x);
}

void check_linear(const LinearTensors& given, bool may_mix_dtypes) {
  const Named rows{"rows", given.rows};
  const Named weight{"weight", given.weight};
  const Checker check("grouped_linear", rows, may_mix_dtypes);
  const Shape shape = check.stack(weight, "[E, out, in]");
  check.plan(given.plan, weight);
  check.like(rows, std::array{given.plan.sources.value_or(given.rows).size(0), shape[2]},
             {"the plan and weight", given.weight});
  check.bias("bias", given.bias, weight);
}

}  // namespace tokenyard::binding
