#include <numeric>
#include <vector>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(ExpertMlpTest);

/// Expert 1 is empty, expert 0 gets most slots, and some are skipped.
Table lopsided_ids(int64_t tokens) {
  const Table picks = Table::random_ids(DType::kInt32, tokens, 2, 0, 10);
  return {DType::kInt32, tokens, 2, [&](int64_t t, int64_t j) {
            return picks.at(t, j) < 7 ? 0 : picks.at(t, j) < 9 ? 2 : -1;
          }};
}

struct Problem {
  static constexpr int64_t kExperts = 3;

  const Device& device;
  Activation activation;
  OwnedLinear up, down;
  Table ids, x, weights, add, grad, out, grad_x, grad_weights;
  OwnedPlan plan;
  Table saved;

  Problem(const Device& on, const Activation& function, DType dtype, bool transposed,
          std::array<int64_t, 3> shape, const PlanOptions& options = {})
      : device(on),
        activation(function),
        up(dtype, kExperts, shape[1], up_width_of(activation, shape[2]), transposed),
        down(dtype, kExperts, shape[2], shape[1], transposed),
        ids(lopsided_ids(shape[0])),
        x(Table::random(dtype, shape[0], shape[1])),
        weights(Table::random(DType::kFloat32, shape[0], 2)),
        add(Table::random(DType::kFloat32, shape[0], shape[1])),
        grad(Table::random(dtype, shape[0], shape[1])),
        out(dtype, shape[0], shape[1]),
        grad_x(dtype, shape[0], shape[1]),
        grad_weights(DType::kFloat64, shape[0], 2),
        plan(device, ids, kExperts, options),
        saved(scratch_of(expert_mlp_saved_bytes(plan.num_rows(), experts()))) {
    synchronize();
  }

  [[nodiscard]] Experts experts() const { return {kExperts, up, down, activation}; }

  void run() const {
    const Table scratch = scratch_of(expert_mlp_scratch_bytes(device, plan.num_rows(), experts()));
    const Table more =
        scratch_of(expert_mlp_backward_scratch_bytes(device, plan.num_rows(), experts()));
    expert_mlp(device, x, plan, weights, experts(), out, scratch.bytes(), {add, saved.bytes()});
    expert_mlp_backward(device, grad, x, plan, weights, experts(), saved.bytes(),
                        {grad_x, grad_weights, up.gradients(), down.gradients()}, more.bytes());
    synchronize();
  }

  void expect_right() const {
    SCOPED_TRACE(testing::Message()
                 << "dtype " << int(x.dtype()) << ", kind " << int(activation.kind) << ", layout "
                 << int(activation.layout) << ", H " << x.cols());
    run();
    ExactLinear exact_up(up);
    ExactLinear exact_down(down);
    Sums sums(out);
    Sums of_x(grad_x);
    Sums of_weights(grad_weights);
    for (int64_t slot = 0; slot < 2 * x.rows(); ++slot) {
      const int64_t token = slot / 2;
      if (slot % 2 == 0) sums.add(token, row_values(add, token));
      if (plan.row(token, slot % 2) < 0) continue;
      const auto expert = static_cast<int64_t>(ids.at(token, slot % 2));
      const double weight = weights.at(token, slot % 2);
      const Vector in = row_values(x, token);
      Vector pre = exact_up.forward(expert, in);
      const Vector result = exact_down.forward(expert, activated(activation, pre));
      sums.add(token, result, weight);
      Vector back = row_values(grad, token);
      of_weights.values[slot] = std::inner_product(back.begin(), back.end(), result.begin(), 0.0);
      for (double& value : back) value *= weight;
      // The backward pass starts from rounded values, which may lie on the other side of a kink.
      for (double& value : pre) value = round_to(x.dtype(), value);
      back = exact_down.backward(expert, activated(activation, pre), back);
      of_x.add(token, exact_up.backward(expert, in, activation_gradient(activation, pre, back)));
    }
    EXPECT_TRUE(sums.are_in(out, x.dtype()));
    EXPECT_TRUE(of_x.are_in(grad_x, x.dtype()));
    EXPECT_TRUE(of_weights.are_in(grad_weights, x.dtype()));
    exact_up.expect_gradients();
    exact_down.expect_gradients();
  }
};

TEST_P(ExpertMlpTest, ComputesAndDifferentiatesEveryActivation) {
  size_t turn = 0;
  for (const Activation& activation : every_activation()) {
    const std::array<int64_t, 3> shape{5, turn % 5 < 3 ? 24 : 13, turn % 5 < 4 ? 40 : 11};
    Problem(device(), activation, kFloats.at(turn % 4), turn % 8 >= 4, shape).expect_right();
    ++turn;
  }
}

TEST_P(ExpertMlpTest, CrossesTilesInEveryDirection) {
  const Activation interleaved{.layout = Activation::Layout::kInterleaved};
  Problem(device(), {}, DType::kFloat16, false, {110, 16, 8}).expect_right();
  Problem(device(), {}, DType::kBFloat16, false, {4, 264, 8}).expect_right();
  Problem(device(), {}, DType::kFloat16, true, {4, 8, 264}).expect_right();
  Problem(device(), interleaved, DType::kFloat16, true, {4, 8, 136}).expect_right();
  Problem(device(), interleaved, DType::kFloat32, false, {110, 4, 4}).expect_right();
  Problem(device(), {}, DType::kFloat64, true, {110, 3, 67}).expect_right();
}

TEST_P(ExpertMlpTest, TakesPaddingAndEmptyBatches) {
  Problem(device(), {}, DType::kFloat16, false, {9, 8, 8}, {.capacity = 300}).expect_right();
  Problem(device(), {}, DType::kFloat32, false, {9, 8, 8}, {.capacity = 4, .align = 8})
      .expect_right();
  Problem(device(), {}, DType::kFloat16, false, {20, 13, 11}, {.capacity = 2}).expect_right();
  Problem(device(), {}, DType::kFloat32, true, {20, 7, 8}, {.capacity = 3, .align = 4})
      .expect_right();
  Problem(device(), {}, DType::kBFloat16, false, {0, 8, 8}).expect_right();
  Problem(device(), {}, DType::kBFloat16, false, {0, 8, 8}, {.capacity = 2}).expect_right();

  // A slot that is struck out afterwards leaves padding in the middle of its segment.
  Problem struck(device(), {}, DType::kFloat16, false, {9, 8, 8});
  struck.plan.rows.integers()[struck.plan.source(1)] = -1;
  struck.plan.sources.integers()[1] = -1;
  struck.expect_right();
}

TEST_P(ExpertMlpTest, AHandMadePlanStaysInBounds) {
  const Problem problem(device(), {}, DType::kBFloat16, false, {9, 8, 8});
  for (const Table* array : {&problem.plan.rows, &problem.plan.sources}) {
    for (int32_t& index : array->integers()) index = index % 3 == 0 ? index * 100000 - 7 : index;
  }
  problem.run();
  for (const auto& offsets : std::vector<std::array<int32_t, 4>>{
           {0, 18, 0, 18}, {-5, 3, 900, INT32_MAX}, {INT32_MAX, INT32_MIN, 4, 2}}) {
    std::ranges::copy(offsets, problem.plan.offsets.integers().begin());
    if (std::holds_alternative<Cpu>(device())) {
      EXPECT_THAT([&] { problem.run(); }, is_refused("plan.offsets must rise"));
    } else {
      EXPECT_NO_THROW(problem.run());
    }
  }
}

TEST_P(ExpertMlpTest, NamesMisuse) {
  const Problem p(device(), {}, DType::kFloat32, false, {2, 4, 4});
  const Table scratch = scratch_of(expert_mlp_backward_scratch_bytes(device(), 4, p.experts()));
  const auto backward = [&](Scratch saved, const ExpertGradients& out) {
    return [=, &p, &scratch] {
      expert_mlp_backward(device(), p.grad, p.x, p.plan, p.weights, p.experts(), saved, out,
                          scratch.bytes());
    };
  };
  EXPECT_THAT(backward(p.saved.bytes().first(16), {}), is_refused("saved has 16 bytes"));
  EXPECT_THAT(backward(p.saved.bytes(), {.up = p.down.gradients()}),
              is_refused("out.up.weight has shape [4, 4]"));
  EXPECT_THAT(backward(p.saved.bytes(), {.down = {p.down.gradients().weight, 0}}),
              is_refused("out.down.expert_stride is 0"));
  EXPECT_THAT([&] { expert_mlp(device(), p.x, p.plan, p.weights, p.experts(), p.out, {}); },
              is_refused("scratch has 0 bytes"));
}

void expect_right_linear(const Device& device, DType dtype, bool transposed, bool allow_tf32) {
  const OwnedPlan plan(device, lopsided_ids(12), 3, {.align = 4});
  synchronize();
  const OwnedLinear own(dtype, 3, 40, 24, transposed);
  ExpertLinear linear = own;
  linear.allow_tf32 = allow_tf32;
  const auto padded_with = [&](int64_t cols, double filler) {
    const Table values = Table::random(dtype, plan.num_rows(), cols);
    return Table(dtype, plan.num_rows(), cols, [&](int64_t row, int64_t col) {
      return plan.source(row) < 0 ? filler : values.at(row, col);
    });
  };
  const Table rows = padded_with(40, 0);
  const Table grad = padded_with(24, NAN);
  const Table out(dtype, plan.num_rows(), 24);
  const Table grad_rows(dtype, plan.num_rows(), 40);
  const Table scratch =
      scratch_of(grouped_linear_scratch_bytes(device, plan.num_rows(), 3, linear));
  grouped_linear(device, rows, plan, linear, out, scratch.bytes());
  grouped_linear_backward(device, grad, rows, plan, linear, grad_rows, own.gradients(),
                          scratch.bytes());

  ExactLinear exact(own);
  Sums sums(out);
  Sums of_rows(grad_rows);
  for (int64_t row = 0; row < plan.num_rows(); ++row) {
    if (plan.source(row) < 0) continue;
    const int64_t expert = row < plan.offsets.integers()[1] ? 0 : 2;
    sums.add(row, exact.forward(expert, row_values(rows, row)));
    of_rows.add(row, exact.backward(expert, row_values(rows, row), row_values(grad, row)));
  }
  const DType precision = allow_tf32 ? DType::kFloat16 : dtype;
  EXPECT_TRUE(sums.are_in(out, precision));
  EXPECT_TRUE(of_rows.are_in(grad_rows, precision));
  EXPECT_TRUE(exact.grad_weight.are_in(own.grad_weight, precision));
  EXPECT_TRUE(exact.grad_bias.are_in(own.grad_bias, dtype));
}

TEST_P(ExpertMlpTest, GroupedLinearKeepsPaddingAtZero) {
  for (const bool transposed : {false, true}) {
    expect_right_linear(device(), DType::kBFloat16, transposed, false);
    expect_right_linear(device(), DType::kFloat32, transposed, false);
    expect_right_linear(device(), DType::kFloat32, transposed, true);
  }
}

}  // namespace
}  // namespace tokenyard::test
