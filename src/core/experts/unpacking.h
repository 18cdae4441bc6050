// A GEMM decodes a packed weight again for each tile of rows. Where experts have many tiles, it is
// quicker to unpack a few experts at a time and run the dense GEMM, which gives the same bits.
#pragma once

#include <cstdint>

#include "core/arena.h"
#include "core/gemm/job.h"

namespace tokenyard::detail {

/// Unpacks the experts of `part` that have rows, and fills in its tiles.
struct UnpackJob {
  Packed packed;
  Schedule whole;
  int32_t first;
  /// A schedule of the experts from `first` on, which it numbers from 0.
  Schedule part;
  Matrix out;

  /// `job` for these experts alone.
  [[nodiscard]] GemmJob narrowed(GemmJob job) const {
    const auto skip = [&](ConstMatrix& matrix, int64_t expert_stride) {
      if (matrix.data != nullptr) matrix.data = address_of(matrix, 0, first * expert_stride);
    };
    job.schedule = part;
    job.linear.packed = {};
    job.linear.weight = {out.data, out.dtype, packed.rows, packed.cols};
    job.linear.expert_stride = int64_t{packed.rows} * packed.cols;
    skip(job.linear.bias, job.linear.bias.stride);
    skip(job.low_linear.weight, job.low_linear.expert_stride);
    return job;
  }
};

class Unpacking {
 public:
  /// Unpacks nothing.
  Unpacking() = default;

  Unpacking(Arena& arena, const Schedule& schedule, DType dtype, int64_t num_values)
      : values_(arena.matrix(dtype, 1, num_values)),
        tiles_(arena.take<Segment>(num_values > 0 ? schedule.most_tiles : 0)),
        num_tiles_(arena.take<int32_t>(1)) {}

  /// How many of the weight's experts there is room for.
  [[nodiscard]] int64_t room(const Packed& packed) const {
    return values_.cols / greater<int64_t>(int64_t{packed.rows} * packed.cols, 1);
  }

  /// Calls visit(job) for equal batches of experts. There must be room for one.
  template <class Visit>
  void for_each_batch(const Packed& packed, const Schedule& whole, Visit visit) const {
    const int64_t batches = ceil_div(whole.num_experts, room(packed));
    const auto start = [&](int64_t i) {
      return static_cast<int32_t>(whole.num_experts * i / batches);
    };
    for (int64_t i = 0; i < batches; ++i) {
      Schedule part = whole;
      part.num_experts = start(i + 1) - start(i);
      part.num_tiles = num_tiles_;
      part.tiles = tiles_;
      const Matrix out(values_.data, values_.dtype, int64_t{part.num_experts} * packed.rows,
                       packed.cols);
      visit(UnpackJob{packed, whole, start(i), part, out});
    }
  }

 private:
  Matrix values_;
  Segment* tiles_ = nullptr;
  int32_t* num_tiles_ = nullptr;
};

}  // namespace tokenyard::detail
