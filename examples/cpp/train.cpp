// A few steps of gradient descent on an expert layer, which learns to halve its tokens.
#include <tokenyard/tokenyard.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <random>
#include <vector>

namespace ty = tokenyard;
using ty::DType;

constexpr int64_t kTokens = 256;
constexpr int64_t kHidden = 16;
constexpr int64_t kWidth = 32;
constexpr int64_t kExperts = 4;
constexpr int64_t kChoices = 2;
constexpr int64_t kRows = kTokens * kChoices;

/// `count` matrices of float32, one after another.
struct Floats {
  int64_t rows;
  int64_t cols;
  std::vector<float> values;

  Floats(int64_t height, int64_t width, int64_t count = 1)
      : rows(height), cols(width), values(count * rows * cols) {}

  ty::Matrix first() { return {values.data(), DType::kFloat32, rows, cols}; }

  void draw(std::mt19937& source, float bound) {
    std::ranges::generate(values,
                          [&] { return std::uniform_real_distribution(-bound, bound)(source); });
  }

  void descend(const Floats& grad, float rate) {
    for (size_t i = 0; i < values.size(); ++i) values[i] -= rate * grad.values[i];
  }
};

int main() try {
  const ty::Device device = ty::Cpu{ty::threads()};
  std::mt19937 source(0);
  Floats x(kTokens, kHidden), logits(kTokens, kExperts), weights(kTokens, kChoices);
  Floats w_up(2 * kWidth, kHidden, kExperts), w_down(kHidden, kWidth, kExperts);
  Floats y = x, grad_y = x, grad_up = w_up, grad_down = w_down;
  x.draw(source, 2);
  logits.draw(source, 1);
  w_up.draw(source, 0.25F);
  w_down.draw(source, 0.1F);

  const ty::Experts experts{
      .count = kExperts, .up = {.weight = w_up.first()}, .down = {.weight = w_down.first()}};
  const ty::ExpertGradients gradients{.up = {grad_up.first()}, .down = {grad_down.first()}};
  std::vector<std::byte> saved(ty::expert_mlp_saved_bytes(kRows, experts));
  std::vector<std::byte> scratch(
      std::max({ty::plan_scratch_bytes(device, kTokens, kChoices, kExperts),
                ty::expert_mlp_scratch_bytes(device, kRows, experts),
                ty::expert_mlp_backward_scratch_bytes(device, kRows, experts)}));

  std::vector<int32_t> ids(kRows), rows(kRows), sources(kRows);
  std::vector<int32_t> counts(kExperts), offsets(kExperts + 1), demand(kExperts);
  const ty::Matrix id_view(ids.data(), DType::kInt32, kTokens, kChoices);
  const ty::Plan plan{kTokens, kChoices, rows, sources, counts, offsets, demand};
  ty::route(device, logits.first(), weights.first(), id_view, {.renormalize = true});
  ty::plan(device, id_view, kExperts, plan, scratch);

  std::vector<double> losses;
  for (int step = 0; step < 100; ++step) {
    ty::expert_mlp(device, x.first(), plan, weights.first(), experts, y.first(), scratch,
                   {.saved = saved});
    double loss = 0;
    for (size_t i = 0; i < y.values.size(); ++i) {
      const float error = y.values[i] - x.values[i] / 2;
      loss += error * error / kTokens;
      grad_y.values[i] = 2 * error / kTokens;
    }
    ty::expert_mlp_backward(device, grad_y.first(), x.first(), plan, weights.first(), experts,
                            saved, gradients, scratch);
    w_up.descend(grad_up, 0.5F);
    w_down.descend(grad_down, 0.5F);
    losses.push_back(loss);
  }
  std::cout << "the loss fell from " << losses.front() << " to " << losses.back() << '\n';
  return losses.back() < losses.front() / 10 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
