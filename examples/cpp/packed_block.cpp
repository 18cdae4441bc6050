// This is a whole MoE block with packed weights: the router, the experts in int4, and the residual.
#include <tokenyard/tokenyard.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace ty = tokenyard;
using ty::DType;

namespace {

constexpr int64_t kTokens = 5;
constexpr int64_t kExperts = 8;
constexpr int64_t kChoices = 2;
constexpr int64_t kHidden = 128;
constexpr int64_t kWidth = 64;
constexpr ty::WeightBlock kBlock{1, 32};

/// This owns the memory of a matrix, since the library only takes views.
template <class T>
struct Owned {
  std::vector<T> values;
  ty::Matrix view;

  Owned(DType dtype, int64_t rows, int64_t cols)
      : values(rows * cols), view(values.data(), dtype, rows, cols) {}
};

Owned<float> random_matrix(std::mt19937& generator, int64_t rows, int64_t cols, float deviation) {
  Owned<float> matrix(DType::kFloat32, rows, cols);
  std::normal_distribution<float> normal(0, deviation);
  for (float& value : matrix.values) value = normal(generator);
  return matrix;
}

/// A checkpoint would supply these three arrays. Here, `quantize` makes them.
struct PackedWeight {
  Owned<uint8_t> codes;
  Owned<uint16_t> scales;
  Owned<uint8_t> zeros;

  PackedWeight(const ty::Device& device, const ty::Matrix& dense)
      : codes(DType::kByte, dense.rows, dense.cols / 2),
        scales(DType::kBFloat16, dense.rows, dense.cols / kBlock.inputs),
        zeros(DType::kByte, dense.rows, dense.cols / kBlock.inputs) {
    ty::quantize(device, dense, kExperts, ty::WeightFormat::kInt4, kBlock,
                 {codes.view, scales.view, zeros.view});
  }

  [[nodiscard]] ty::ExpertLinear linear() const {
    ty::ConstMatrix first_expert = codes.view;
    first_expert.rows /= kExperts;
    return {.weight = {nullptr, DType::kFloat32, first_expert.rows, 2 * first_expert.cols},
            .packed = ty::QuantizedWeight{.format = ty::WeightFormat::kInt4,
                                          .codes = first_expert,
                                          .scales = scales.view,
                                          .zeros = zeros.view,
                                          .block = kBlock}};
  }
};

/// The router's own product is yours to compute, with any BLAS.
Owned<float> logits_of(const Owned<float>& x, const Owned<float>& router) {
  Owned<float> logits(DType::kFloat32, kTokens, kExperts);
  for (int64_t i = 0; i < kTokens * kExperts; ++i) {
    const auto token = x.values.begin() + i / kExperts * kHidden;
    const auto expert = router.values.begin() + i % kExperts * kHidden;
    logits.values[i] = std::inner_product(token, token + kHidden, expert, 0.F);
  }
  return logits;
}

std::vector<float> block(const ty::Device& device, const Owned<float>& x,
                         const Owned<float>& router, const ty::Experts& experts) {
  const Owned<float> weights(DType::kFloat32, kTokens, kChoices);
  const Owned<int32_t> ids(DType::kInt32, kTokens, kChoices);
  ty::route(device, logits_of(x, router).view, weights.view, ids.view, {.renormalize = true});
  std::vector<std::byte> scratch(ty::expert_mlp_scratch_bytes(device, kTokens, kChoices, experts));
  std::vector<float> y(kTokens * kHidden);
  ty::expert_mlp(device, x.view, ids.view, weights.view, experts,
                 {y.data(), DType::kFloat32, kTokens, kHidden}, scratch, x.view);
  return y;
}

}  // namespace

int main() try {
  const ty::Device device = ty::Cpu{ty::threads()};
  std::mt19937 generator(std::random_device{}());
  const Owned<float> x = random_matrix(generator, kTokens, kHidden, 1);
  const Owned<float> router = random_matrix(generator, kExperts, kHidden, 0.1F);
  const Owned<float> w_up = random_matrix(generator, kExperts * 2 * kWidth, kHidden, 0.1F);
  const Owned<float> w_down = random_matrix(generator, kExperts * kHidden, kWidth, 0.1F);
  const PackedWeight up(device, w_up.view);
  const PackedWeight down(device, w_down.view);

  const auto packed = block(device, x, router, {kExperts, up.linear(), down.linear()});
  const auto dense = block(device, x, router,
                           {kExperts,
                            {{w_up.values.data(), DType::kFloat32, 2 * kWidth, kHidden}},
                            {{w_down.values.data(), DType::kFloat32, kHidden, kWidth}}});
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < dense.size(); ++i) {
    error += std::pow(packed[i] - dense[i], 2);
    size += std::pow(dense[i] - x.values[i], 2);
  }
  std::cout << "int4 changes the experts' result by " << 100 * std::sqrt(error / size) << "%\n";
  return error < 0.1 * size ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
