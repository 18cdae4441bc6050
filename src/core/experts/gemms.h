// Gemms launches the grouped GEMMs of one pass, and leaves out those with nothing to write.
#pragma once

#include "core/experts/call.h"

namespace tokenyard::detail {

/// A product takes these rows, in the plan's order or gathered from tokens.
struct Operand {
  ConstMatrix rows;
  bool gathers = false;
};

class Gemms {
 public:
  /// This takes the schedule from `arena`, and room for so many dequantised values.
  Gemms(Arena& arena, const Launcher& launcher, int64_t num_rows, int64_t num_experts, DType dtype,
        int64_t dequantized_values);
  Gemms(Arena& arena, const LayerCall& call);

  /// This comes first. Without routing `weights`, a gather reads each row itself.
  void schedule(const RowMap& row_map, const Plan& plan, const std::optional<ConstMatrix>& weights,
                bool has_weight_gradients) const;

  /// `product` is the choice for the job's weight. Without `by_token`, a gather reads each row
  /// itself and leaves padding out. This returns the kernel that ran.
  Kernel run(std::string_view name, GemmJob job, const Product& product = {},
             bool by_token = true) const;

  /// This writes the job's `rounded_out`, for an FP8 product with its weight.
  void round_rows(std::string_view name, GemmJob job) const;

  /// This multiplies the `gathered` side of `linear` by the `other` side.
  void weight_gradient(const Linear& linear, const LinearGradients& out,
                       const ConstMatrix& gathered, bool gathers_inputs,
                       const ConstMatrix& other) const;

  /// This takes the scratch that a bias of `cols` needs for its gradient.
  Matrix tile_sums(Arena& arena, int64_t cols) const {
    return arena.matrix(sum_dtype(dequantized_.dtype), tiles.most_tiles, cols);
  }
  void bias_gradient(const LinearGradients& out, const Operand& grad, bool is_weighted,
                     const Matrix& sums) const;

  const Launcher& launch;
  Schedule tiles;

 private:
  Kernel launch_gemm(std::string_view name, GemmJob job) const;
  void launch_fp8_gemm(std::string_view name, GemmJob job, const Product& product) const;

  Matrix dequantized_;
  /// This is the schedule of the experts that are dequantised together.
  Schedule part_;
};

}  // namespace tokenyard::detail
