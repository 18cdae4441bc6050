#include <algorithm>
#include <cmath>

#include "support/expected.h"
#include "support/experts.h"

namespace tokenyard::test {
namespace {

TOKENYARD_SUITE(QuantizedTest);

constexpr int64_t kExperts = 2;
constexpr std::array kFormats = {WeightFormat::kFp8, WeightFormat::kMxfp4, WeightFormat::kInt4,
                                 WeightFormat::kNvfp4, WeightFormat::kInt8};

DType scale_dtype(WeightFormat format) {
  const bool has_integers = format == WeightFormat::kInt4 || format == WeightFormat::kInt8;
  return format == WeightFormat::kFp8 ? DType::kFloat32
         : has_integers               ? DType::kBFloat16
                                      : DType::kByte;
}

bool has_bytes(WeightFormat format) {
  return format == WeightFormat::kFp8 || format == WeightFormat::kInt8;
}

int64_t blocks(int64_t size, int64_t block) { return (size + block - 1) / block; }

/// Random weights, packed. `dense` holds their values.
struct PackedLinear {
  OwnedLinear dense;
  Table original, codes, scales, zeros, row_scales;
  QuantizedWeight packed;

  PackedLinear(const Device& device, WeightFormat format, WeightBlock block, DType dtype,
               int64_t in, int64_t out)
      : dense(dtype, kExperts, in, out, false),
        original(Table::random(dtype, kExperts * out, in)),
        codes(DType::kByte, kExperts * out, has_bytes(format) ? in : in / 2),
        scales(scale_dtype(format), kExperts * blocks(out, block.outputs),
               blocks(in, block.inputs)),
        zeros(DType::kByte, scales.rows(), scales.cols()),
        row_scales(DType::kFloat32, kExperts, out),
        packed{format, codes, kDense, scales, std::nullopt, block} {
    packed.codes.rows = out;
    QuantizeOutputs outputs{codes, scales};
    if (format == WeightFormat::kInt4) {
      outputs.zeros = zeros;
      packed.zeros = zeros;
    }
    if (format == WeightFormat::kNvfp4) {
      outputs.row_scales = row_scales;
      packed.row_scales = row_scales;
    }
    quantize(device, original, kExperts, format, block, outputs);
    dequantize(device, packed, kExperts, dense.weight);
    synchronize();
  }

  operator ExpertLinear() const {
    ExpertLinear linear = dense;
    linear.weight.data = nullptr;
    linear.packed = packed;
    return linear;
  }
};

/// The first is what fast kernels take, and the second what only the plain ones do.
std::array<WeightBlock, 2> blocks_of(WeightFormat format) {
  if (has_bytes(format)) return {{{16, 64}, {5, 7}}};
  if (format == WeightFormat::kNvfp4) return {{{1, 16}, {1, 16}}};
  return {{{1, 32}, {1, format == WeightFormat::kInt4 ? 6 : 32}}};
}

TEST_P(QuantizedTest, ValuesComeBackWithinHalfAStep) {
  for (const WeightFormat format : kFormats) {
    for (const WeightBlock block : blocks_of(format)) {
      const PackedLinear linear(device(), format, block, DType::kFloat32,
                                block.inputs == 64 ? 96 : 70, 19);
      const double step = format == WeightFormat::kFp8    ? 32.0 / 448
                          : format == WeightFormat::kInt4 ? 2.05 / 15
                          : format == WeightFormat::kInt8 ? 1.05 / 127
                                                          : 0.5;
      EXPECT_TRUE(linear.dense.weight.holds(
          [&](int64_t row, int64_t col) { return linear.original.at(row, col); }, step / 2));
    }
  }
}

struct PackedProblem {
  const Device& device;
  PackedLinear up, down;
  Table ids, x, weights;

  PackedProblem(const Device& on, WeightFormat format, WeightBlock block, DType dtype,
                std::array<int64_t, 3> shape)
      : device(on),
        up(on, format, block, dtype, shape[1], 2 * shape[2]),
        down(on, format, block, dtype, shape[2], shape[1]),
        ids(DType::kInt32, shape[0], 2,
            [](int64_t t, int64_t j) { return (2 * t + j) % 9 == 1 ? 1
                                              : t == 3             ? -1
                                                                   : 0; }),
        x(Table::random(dtype, shape[0], shape[1])),
        weights(Table::random(DType::kFloat32, shape[0], 2)) {}

  [[nodiscard]] Table like_x() const { return {x.dtype(), x.rows(), x.cols()}; }

  /// The result and x's gradient.
  [[nodiscard]] std::array<Table, 2> train(const Experts& experts) const {
    const OwnedPlan plan(device, ids, kExperts);
    std::array results{like_x(), like_x()};
    const int64_t rows = plan.num_rows();
    const Table saved = scratch_of(expert_mlp_saved_bytes(rows, experts));
    const Table scratch =
        scratch_of(std::max(expert_mlp_scratch_bytes(device, rows, experts),
                            expert_mlp_backward_scratch_bytes(device, rows, experts)));
    expert_mlp(device, x, plan, weights, experts, results[0], scratch.bytes(),
               {.saved = saved.bytes()});
    expert_mlp_backward(device, x, x, plan, weights, experts, saved.bytes(), {.x = results[1]},
                        scratch.bytes());
    synchronize();
    return results;
  }

  [[nodiscard]] Table streamed(const Experts& experts) const {
    Table out = like_x();
    const Table scratch = scratch_of(decode_scratch_bytes(device, x.rows(), 2, experts));
    decode(device, x, ids, weights, experts, out, scratch.bytes());
    synchronize();
    return out;
  }
};

TEST_P(QuantizedTest, TheLayerAndItsGradientAreThoseOfTheUnpackedWeights) {
  size_t turn = 0;
  for (const WeightFormat format : kFormats) {
    const auto [fast, plain] = blocks_of(format);
    for (const PackedProblem& p :
         {PackedProblem(device(), format, fast, kFloats.at(turn % 2), {5, 96, 32}),
          PackedProblem(device(), format, plain, kFloats.at(turn % 3), {5, 38, 10})}) {
      const auto got = p.train({kExperts, p.up, p.down});
      const auto expected = p.train({kExperts, p.up.dense, p.down.dense});
      EXPECT_TRUE(is_near(got[0], expected[0]));
      EXPECT_TRUE(is_near(got[1], expected[1]));
      EXPECT_TRUE(is_near(p.streamed({kExperts, p.up, p.down}), expected[0]));
    }
    ++turn;
  }
}

TEST_P(QuantizedTest, StreamingTakesDeepWeightsAndManySlotsOfOneExpert) {
  size_t turn = 0;
  for (const WeightFormat format : kFormats) {
    // On a GPU, the last batch takes teams, and several of them for its busy expert.
    for (const auto& shape : {std::array<int64_t, 3>{1, 800, 32},
                              {19, turn == 2 ? 544 : 64, 32},
                              {39, turn == 1 ? 800 : 32, 32}}) {
      const PackedProblem p(device(), format, blocks_of(format)[0], kFloats.at(turn % 2), shape);
      EXPECT_TRUE(is_near(p.streamed({kExperts, p.up, p.down}),
                          p.streamed({kExperts, p.up.dense, p.down.dense})));
    }
    ++turn;
  }
}

TEST_P(QuantizedTest, NamesMisuse) {
  const PackedLinear linear(device(), WeightFormat::kInt4, {}, DType::kFloat16, 64, 4);
  const auto changed = [&](auto change) {
    return [=, &linear] {
      QuantizedWeight weight = linear.packed;
      change(weight);
      dequantize(device(), weight, kExperts, linear.dense.weight);
    };
  };
  EXPECT_THAT(changed([](QuantizedWeight& w) { w.block.inputs = 64; }),
              is_refused("scales has shape"));
  EXPECT_THAT(changed([](QuantizedWeight& w) { w.format = WeightFormat::kMxfp4; }),
              is_refused("scales must be float8_e8m0fnu"));
  EXPECT_THAT(changed([](QuantizedWeight& w) { w.codes.dtype = DType::kInt32; }),
              is_refused("codes has dtype"));
}

}  // namespace
}  // namespace tokenyard::test
