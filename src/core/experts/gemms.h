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
  /// These count the values of some experts' weights, and of a product's other operands.
  struct Room {
    int64_t staged;
    int64_t padded;
  };
  /// This is the room that such an operand needs.
  static int64_t padded_values(int64_t rows, int64_t cols, DType dtype, const Machine& machine);

  /// This takes the schedule and the room from `arena`.
  Gemms(Arena& arena, const Launcher& launcher, int64_t num_rows, int64_t num_experts, DType dtype,
        Room room);
  Gemms(Arena& arena, const LayerCall& call);

  /// This comes first. Without routing `weights`, a gather reads each row itself.
  void schedule(const RowMap& row_map, const Plan& plan, const std::optional<ConstMatrix>& weights,
                bool has_weight_gradients) const;

  /// `product` is the choice for the job's weight. Without `by_token`, a gather reads each row
  /// itself and leaves padding out.
  void run(std::string_view name, GemmJob job, const Product& product = {},
           bool by_token = true) const;

  /// This writes the job's `rounded_out`, for an FP8 product with its weight.
  void round_rows(std::string_view name, GemmJob job) const;

  /// This multiplies the `gathered` side of `linear` by the `other` side.
  void weight_gradient(const Linear& linear, const LinearGradients& out,
                       const ConstMatrix& gathered, bool gathers_inputs,
                       const ConstMatrix& other) const;

  /// This takes the scratch that a bias of `cols` needs for its gradient.
  Matrix tile_sums(Arena& arena, int64_t cols) const {
    return arena.matrix(sum_dtype(staged_.dtype), tiles.most_tiles, cols);
  }
  void bias_gradient(const LinearGradients& out, const Operand& grad, bool is_weighted,
                     const Matrix& sums) const;

  const Launcher& launch;
  Schedule tiles;

 private:
  Padding pad_operands(GemmJob& job) const;
  /// This puts these experts' weights in scratch, and gives the job that multiplies them there.
  [[nodiscard]] GemmJob stage(const GemmJob& job, int32_t first, int32_t end) const;
  void launch_gemm(std::string_view name, GemmJob job, Padding padding) const;
  void launch_fp8_gemm(std::string_view name, GemmJob job, const Product& product) const;

  Matrix staged_;
  Matrix padded_;
  /// This is the schedule of the experts that are staged together.
  Schedule part_;
};

}  // namespace tokenyard::detail
