// Sends three tokens to two of four experts each, and brings the results back.
#include <tokenyard/tokenyard.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <iostream>
#include <vector>

namespace ty = tokenyard;
using ty::DType;

constexpr int64_t kTokens = 3;
constexpr int64_t kChoices = 2;
constexpr int64_t kExperts = 4;
constexpr int64_t kHidden = 2;

int main() try {
  const ty::Device device = ty::Cpu{ty::threads()};
  const std::vector<float> x = {1, 2, 3, 4, 5, 6};
  const std::vector<int32_t> expert_ids = {3, 1, 0, 2, 1, -1};  // -1 is skipped
  const std::vector<float> weights = {0.5, 0.5, 0.25, 0.75, 1, 0};

  // The caller owns all memory, and every size follows from the shapes.
  const int64_t num_rows = ty::plan_num_rows(kTokens, kChoices, kExperts);
  std::vector<int32_t> slot_rows(kTokens * kChoices), sources(num_rows);
  std::vector<int32_t> counts(kExperts), offsets(kExperts + 1), demand(kExperts);
  std::vector<std::byte> scratch(ty::plan_scratch_bytes(device, kTokens, kChoices, kExperts));
  const ty::Plan plan{kTokens, kChoices, slot_rows, sources, counts, offsets, demand};
  ty::plan(device, {expert_ids.data(), DType::kInt32, kTokens, kChoices}, kExperts, plan, scratch);

  std::vector<float> rows(num_rows * kHidden), out(kTokens * kHidden);
  const ty::Matrix row_view(rows.data(), DType::kFloat32, num_rows, kHidden);
  ty::dispatch(device, {x.data(), DType::kFloat32, kTokens, kHidden}, plan, row_view);
  for (int64_t expert = 0; expert < kExperts; ++expert) {  // expert e multiplies by e
    for (int64_t i = offsets[expert] * kHidden; i < offsets[expert + 1] * kHidden; ++i)
      rows[i] *= static_cast<float>(expert);
  }
  ty::combine(device, row_view, plan, {out.data(), DType::kFloat32, kTokens, kHidden},
              ty::ConstMatrix(weights.data(), DType::kFloat32, kTokens, kChoices));

  for (const float value : out) std::cout << value << ' ';
  std::cout << "on " << ty::build_info().cpu_isa << '\n';
  return out == std::vector<float>{2, 4, 4.5, 6, 5, 6} ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
