// These checks name the shapes that Python's caller passed. linear.h declares them.
#include "linear.h"

namespace tokenyard::binding {
namespace {

struct Named {
  Name name;
  const Tensor& tensor;
  /// This is empty unless the tensor holds a packed weight's codes, or is a ticket.
  std::vector<int64_t> packed_shape;

  Named(Name called, const Tensor& value) : name(called), tensor(value) {}
  Named(Name called, const WeightArguments& weight) : name(called), tensor(weight.weight) {
    if (!weight.is_plain()) packed_shape = weight.shape();
  }

  [[nodiscard]] Shape shape() const {
    return packed_shape.empty() ? shape_of(tensor) : packed_shape;
  }
};

std::string dtype_name(const Tensor& tensor) {
  const DType type = library_dtype(dtype_of(tensor));
  return type == DType::kByte ? torch::headeronly::toString(tensor.scalar_type())
                              : "torch." + std::string(detail::name_of(type));
}

class Checker : detail::Check {
 public:
  Checker(Name op, Named lead, bool may_mix_dtypes)
      : Check(op), lead_(std::move(lead)), may_mix_dtypes_(may_mix_dtypes) {
    if (!has_floats(lead_.tensor))
      fail(lead_.name, " has dtype ", dtype_name(lead_.tensor),
           ", but must be a float of 16 to 64 bits");
  }

  using Check::fail;

  void beside(const Named& value) const {
    if (device_of(value.tensor) == device_of(lead_.tensor)) return;
    fail(value.name, " is on ", device_name(device_of(value.tensor)), ", but ", lead_.name,
         " is on ", device_name(device_of(lead_.tensor)));
  }

  /// This is for a tensor that meets the first in a GEMM.
  void operand(const Named& value) const {
    beside(value);
    if (!value.packed_shape.empty()) return;
    if (may_mix_dtypes_ ? has_floats(value.tensor)
                        : dtype_of(value.tensor) == dtype_of(lead_.tensor))
      return;
    fail(value.name, " has dtype ", dtype_name(value.tensor), ", but ", lead_.name, " has ",
         dtype_name(lead_.tensor));
  }

  /// This returns its shape, whose three sizes `sizes` names.
  [[nodiscard]] Shape stack(const Named& value, Name sizes) const {
    const Shape shape = value.shape();
    if (shape.size() != 3) fail(value.name, " has shape ", shape, ", but must be ", sizes);
    operand(value);
    return shape;
  }

  void like(const Named& value, Shape expected, const Named& other) const {
    if (!std::ranges::equal(value.shape(), expected))
      fail(value.name, " has shape ", value.shape(), ", but must be ", expected, " to match ",
           other.name, " ", other.shape());
    beside(value);
  }

  void bias(Name name, const OptionalTensor& value, const Named& weight) const {
    if (!value) return;
    operand({name, *value});
    like({name, *value}, weight.shape().first(2), weight);
  }

  /// The factors have any float dtype, and `a` gives the rank.
  void lora(Name a_name, Name b_name, const LinearArguments& given, const Named& weight) const {
    if (!given.lora_a && !given.lora_b) return;
    if (!given.lora_a || !given.lora_b)
      fail(given.lora_a ? b_name : a_name, " is None, but must be a tensor");
    const Named a{a_name, *given.lora_a};
    const Named b{b_name, *given.lora_b};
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

  void plan(const PlanArguments& routing, const Named& weight) const {
    if (!routing.rows || !routing.sources || !routing.offsets) fail("the plan lacks an array");
    like({"plan.offsets", *routing.offsets}, std::array{weight.shape()[0] + 1}, weight);
    if (routing.sources->dim() != 1)
      fail("plan.sources has shape ", shape_of(*routing.sources), ", but must have 1 dimension");
    for (const Named& array :
         {Named{"plan.rows", *routing.rows}, Named{"plan.sources", *routing.sources},
          Named{"plan.offsets", *routing.offsets}}) {
      beside(array);
      if (library_dtype(dtype_of(array.tensor)) != DType::kInt32)
        fail(array.name, " has dtype ", dtype_name(array.tensor), ", but must be int32");
    }
  }

 private:
  Named lead_;
  bool may_mix_dtypes_;
};

void check_experts(const Checker& check, const LayerArguments& given, bool is_fused) {
  const Named w_up{"w_up", given.up};
  const Named w_down{"w_down", given.down};
  const Shape up = check.stack(w_up, "[E, 2I, H]");
  const Shape down = check.stack(w_down, "[E, H, I]");
  if (const Activation activation = given.activation.view(); is_fused) {
    constexpr std::array kLayouts = {"halves", "interleaved", "ungated"};
    const int64_t outputs = down[2] * (activation.layout == Activation::Layout::kUngated ? 1 : 2);
    if (up[1] != outputs)
      check.fail("w_up has shape ", up, ", but the layout '",
                 kLayouts.at(static_cast<size_t>(activation.layout)), "' and w_down ", down,
                 " make it ", std::array{up[0], outputs, up[2]});
  }
  if (up[0] == 0 || down[2] == 0)
    check.fail("w_down has shape ", down, ", but E and I must be at least 1");
  check.like(w_down, std::array{up[0], up[2], down[2]}, w_up);
  const Shape x = shape_of(given.x);
  if (x.empty() || x.back() != up[2])
    check.like({"x", given.x}, x.empty() ? std::vector{up[2]} : with_last(x, up[2]), w_up);
  check.bias("b_up", given.up.bias, w_up);
  check.bias("b_down", given.down.bias, w_down);
  check.lora("lora_up.a", "lora_up.b", given.up, w_up);
  check.lora("lora_down.a", "lora_down.b", given.down, w_down);
}

}  // namespace

void check_layer(const LayerArguments& given, bool autocasts, bool is_fused) {
  const Named x{"x", given.x};
  const Checker check("expert_mlp", x, autocasts);
  check_experts(check, given, is_fused);
  const OptionalTensor& slots = given.ids ? given.ids : given.plan.rows;
  if (!slots) check.fail("routing is None, but must be expert ids or a Plan");
  const Named routing{"routing", *slots};
  if (routing.shape().empty() || !have_same_tokens(given.x, *slots))
    check.fail("x has shape ", x.shape(), ", but routing has ", routing.shape(), " slots");
  check.beside(routing);
  if (given.plan.rows || given.plan.sources) check.plan(given.plan, {"w_up", given.up});
  if (given.ids && !has_integers(*slots))
    check.fail("routing has dtype ", dtype_name(*slots), ", but must be int32 or int64");
  check.floats_like({"weights", given.weights}, routing);
  if (given.add) check.floats_like({"add", *given.add}, x);
}

void check_linear(const GroupedLinearArguments& given, bool autocasts) {
  const Named rows{"rows", given.rows};
  const Named weight{"weight", given.linear};
  const Checker check("grouped_linear", rows, autocasts);
  const Shape shape = check.stack(weight, "[E, out, in]");
  check.plan(given.plan, weight);
  check.like(rows, std::array{given.plan.sources.value_or(given.rows).size(0), shape[2]},
             {"the plan and weight", given.linear});
  check.bias("bias", given.linear.bias, weight);
}

}  // namespace tokenyard::binding
