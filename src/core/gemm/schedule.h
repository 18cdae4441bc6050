// A plan as the GEMMs read it. The device makes it, so that the host never waits for the offsets.
#pragma once

#include "core/arena.h"
#include "core/plan/jobs.h"

namespace tokenyard::detail {

/// Every kernel cuts an expert's rows into tiles of this height.
constexpr int kTileRows = 128;

/// A Segment is an expert's rows, without the padding at their end.
struct alignas(16) Segment {
  int32_t expert;
  int32_t begin;
  int32_t end;
  int32_t first_tile;

  [[nodiscard]] TOKENYARD_INLINE int32_t tiles() const {
    return static_cast<int32_t>((static_cast<uint32_t>(end - begin) + kTileRows - 1) / kTileRows);
  }
};

/// Whatever the plan held, every index here is in range, and no two segments overlap.
struct Schedule {
  int32_t num_experts = 0;
  int32_t num_rows = 0;
  int32_t most_tiles = 0;
  int32_t* num_tiles = nullptr;
  uint32_t* claimed = nullptr;       // A GEMM's blocks count here, and leave it at 0.
  Segment* segments = nullptr;       // There is one for each expert.
  Segment* longest_first = nullptr;  // These are in any order if there are very many.
  Segment* tiles = nullptr;          // Each tile is part of this segment.
  int32_t* tokens = nullptr;         // A gather reads this for each row. Padding has -1.
  int32_t* own_rows = nullptr;       // Each row has its own number or -1, if the job sorts.
  void* weights = nullptr;           // Each row has a routing weight, in the accumulators' dtype.

  Schedule() = default;

  Schedule(Arena& arena, int64_t rows, int64_t experts, DType dtype)
      : num_experts(static_cast<int32_t>(experts)),
        num_rows(static_cast<int32_t>(rows)),
        most_tiles(static_cast<int32_t>(lesser(rows, rows / kTileRows + experts))),
        num_tiles(arena.take<int32_t>(1)),
        claimed(arena.take<uint32_t>(1)),
        segments(arena.take<Segment>(experts)),
        longest_first(arena.take<Segment>(experts)),
        tiles(arena.take<Segment>(most_tiles)),
        tokens(arena.take<int32_t>(rows)),
        own_rows(arena.take<int32_t>(rows)),
        weights(arena.take<std::byte>(rows * size_of(sum_dtype(dtype)))) {}
};

struct ScheduleJob {
  RowMap row_map;
  const int32_t* offsets;
  ConstMatrix weights = {};
  /// Otherwise there are no weights, and a gather reads each row itself and leaves padding out.
  bool by_token = true;
  DType dtype;
  bool sorts = false;  // This asks for `longest_first`.
  Schedule out;

  [[nodiscard]] TOKENYARD_INLINE int32_t offset(int32_t expert) const {
    return lesser(greater(offsets[expert], 0), row_map.num_rows);
  }

  /// This fills in one row. weight_at(token, choice) reads `weights`.
  TOKENYARD_CALLS_ANY
  template <class WeightAt>
  TOKENYARD_INLINE void record_row(int32_t row, WeightAt weight_at) const {
    const int32_t slot = row_map.is_padding(row) ? -1 : row_map.sources[row];
    out.tokens[row] = slot < 0 ? -1 : by_token ? slot / row_map.k : row;
    if (sorts) out.own_rows[row] = slot < 0 ? -1 : row;
    if (!by_token) return;
    const double weight = slot < 0 ? 0 : weight_at(slot / row_map.k, slot % row_map.k);
    if (dtype == DType::kFloat64) {
      static_cast<double*>(out.weights)[row] = weight;
    } else {
      static_cast<float*>(out.weights)[row] = static_cast<float>(weight);
    }
  }

  TOKENYARD_INLINE void record_segment(Segment segment) const {
    out.segments[segment.expert] = segment;
    for (int32_t i = 0; i < segment.tiles(); ++i) out.tiles[segment.first_tile + i] = segment;
  }
};

}  // namespace tokenyard::detail
