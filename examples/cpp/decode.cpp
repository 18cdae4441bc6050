// One decoding step of an MoE layer: choose a token's experts, then run them.
#include <tokenyard/tokenyard.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace ty = tokenyard;
using ty::DType;

constexpr int64_t kExperts = 3;
constexpr int64_t kChoices = 2;
constexpr int64_t kHidden = 2;
constexpr int64_t kWidth = 1;

int main() try {
  const ty::Device device = ty::Cpu{ty::threads()};
  const std::vector<float> x = {1, 2};
  const std::vector<float> logits = {5, 0, 5};
  const std::vector<float> w_up = {1, 1, 9, 9, 3, 1};    // [E, I, H]
  const std::vector<float> w_down = {2, 0, 9, 9, 0, 4};  // [E, H, I]

  std::vector<float> weights(kChoices);
  std::vector<int32_t> ids(kChoices);
  const ty::Matrix weight_view(weights.data(), DType::kFloat32, 1, kChoices);
  const ty::Matrix id_view(ids.data(), DType::kInt32, 1, kChoices);
  ty::route(device, {logits.data(), DType::kFloat32, 1, kExperts}, weight_view, id_view,
            {.renormalize = true});

  const ty::Experts experts{.count = kExperts,
                            .up = {.weight = {w_up.data(), DType::kFloat32, kWidth, kHidden}},
                            .down = {.weight = {w_down.data(), DType::kFloat32, kHidden, kWidth}},
                            .activation = {.kind = ty::Activation::Kind::kRelu,
                                           .layout = ty::Activation::Layout::kUngated}};
  std::vector<std::byte> scratch(ty::expert_mlp_scratch_bytes(device, 1, kChoices, experts));
  std::vector<float> y(kHidden);
  ty::expert_mlp(device, {x.data(), DType::kFloat32, 1, kHidden}, id_view, weight_view, experts,
                 {y.data(), DType::kFloat32, 1, kHidden}, scratch);

  std::cout << "experts " << ids[0] << " and " << ids[1] << " give " << y[0] << ' ' << y[1] << '\n';
  return y == std::vector<float>{3, 10} ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
