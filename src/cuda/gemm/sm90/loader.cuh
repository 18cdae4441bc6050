// The warpgroup that walks a block's tiles and fills the stages.
//
// Its first thread drives the copy engine. That cannot gather, so all threads copy a gathered
// operand, and swizzle it by hand. Two blocks whose tiles have the same B each load half, for both.
#pragma once

#include <cstdint>

#include "cuda/gemm/sm90/pipeline.cuh"

namespace tokenyard::detail::cuda::sm90 {

template <class T, Epilogue kEpilogue, bool kAcrossB>
class Loader {
 public:
  __device__ Loader(const Maps& maps, const Launch& launch)
      : maps_(maps), launch_(launch), job_(launch.job) {}

  __device__ __forceinline__ void run() {
    if (!gathers() && !leads()) return;
    const TileOrder& order = launch_.order;
    const uint32_t count = order.count(job_.schedule);
    const uint32_t pairing = launch_.cluster - 1;
    // With an odd count, the last block takes its partner's tile again, without any rows.
    for (uint32_t index = blockIdx.x; (index & ~pairing) < count; index += gridDim.x) {
      const uint32_t own = lesser(index, count - 1);
      const uint32_t other = lesser(index ^ pairing, count - 1);
      const Segment segments[2] = {order.segment(job_.schedule, own),
                                   order.segment(job_.schedule, other)};
      const GemmTile partner = order.tile(segments[1], other);
      GemmTile tile = order.tile(segments[0], own);
      if (index != own) tile.end = tile.begin;
      shares_ = pairing != 0 && partner.expert == tile.expert && partner.col == tile.col;
      if constexpr (kEpilogue == Epilogue::kWeightGradient) {
        load_along_rows(tile);
      } else {
        load_rows(tile);
      }
    }
    begin_stage({{-1}, 0}, true, 0);
    end_stage();
    await_copies<0>();
  }

 private:
  static constexpr int kPerVector = 8;
  static constexpr int kGathered = kBytesOfA / 16 / kGroupThreads;  // vectors of each thread

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static bool leads() { return threadIdx.x == 0; }
  [[nodiscard]] __device__ bool gathers() const { return kEpilogue != Epilogue::kLinear; }

  /// `bytes` are to come from the copy engines.
  __device__ __forceinline__ void begin_stage(const Ticket& ticket, bool is_first, int bytes) {
    turn_.await_empty();
    if (!leads()) return;
    if (is_first) shared().tickets[turn_.slot()] = ticket;
    turn_.full().arrive_expecting(bytes);
  }

  __device__ __forceinline__ void end_stage() {
    if (gathers()) turn_.full().arrive_after_copies();
    ++turn_.count;
  }

  /// corner_of(panel) says where each panel of B lies.
  template <class CornerOf>
  __device__ __forceinline__ void load_b(CornerOf corner_of) const {
    if (shares_) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int panel = static_cast<int>(blockIdx.x % 2) * 2 + i;
        load_box_for_pair(turn_.b() + panel * kPanelBytes, maps_.b, corner_of(panel), turn_.full());
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < 4; ++panel)
        load_box(turn_.b() + panel * kPanelBytes, maps_.b, corner_of(panel), turn_.full());
    }
  }

  __device__ __forceinline__ void load_rows(const GemmTile& tile) {
    const int steps = (job_.depth() + kPanel - 1) / kPanel;
    const int panels = (tile.end - tile.begin + kPanel - 1) / kPanel;  // of A, that have rows
    const int first_row = thread() / 8;
    const int col = thread() % 8 * kPerVector;
    int32_t tokens[kGathered];
#pragma unroll
    for (int i = 0; gathers() && i < kGathered; ++i) {
      const int32_t row = tile.begin + first_row + 16 * i;
      tokens[i] = row < tile.end ? job_.schedule.tokens[row] : -1;
    }
    const TileOutputs outputs(job_, tile);

    if (steps == 0) {
      begin_stage({tile, 0}, true, 0);
      end_stage();
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int32_t depth = step * kPanel;
      begin_stage({tile, steps}, step == 0, kBytesOfB + (gathers() ? 0 : panels * kPanelBytes));
      if (leads()) {
        for (int panel = 0; !gathers() && panel < panels; ++panel) {
          load_box(turn_.a() + panel * kPanelBytes, maps_.rows,
                   {depth, tile.begin + panel * kPanel, 0}, turn_.full());
        }
        load_b([&](int panel) {
          const int32_t output = outputs.at(panel * kPanel);
          return kAcrossB ? Corner{output, depth, tile.expert} : Corner{depth, output, tile.expert};
        });
      }
      if (gathers()) {
        const T* from = row_of<T>(job_.rows, 0) + depth + col;
        const bool is_inside = depth + col < job_.depth();
        const SharedAddress to = turn_.a() + swizzled(first_row, thread() % 8);
#pragma unroll
        for (int i = 0; i < kGathered; ++i) {
          if (i / 4 < panels) {
            copy_async(to + 16 * i * kRowBytes, from + greater(tokens[i], 0) * job_.rows.stride,
                       is_inside && tokens[i] >= 0);
          }
        }
      }
      end_stage();
    }
    if constexpr (kEpilogue == Epilogue::kActivateBackward) load_pre(tile, panels);
  }

  /// The pre-activation follows through the same ring, a stage for each panel of the activation.
  __device__ __forceinline__ void load_pre(const GemmTile& tile, int panels) {
#pragma unroll 1
    for (int32_t col = tile.col; col < tile.col + kTileSums; col += kPanel) {
      const int boxes = col >= job_.width() ? 0 : job_.is_gated() ? 2 : 1;
      begin_stage({}, false, panels * boxes * kPanelBytes);
      for (int group = 0; leads() && group < panels; ++group) {
        for (int box = 0; box < boxes; ++box) {
          load_box(turn_.b() + (2 * group + box) * kPanelBytes, maps_.pre,
                   pre_corner(job_, col, tile.begin + group * kPanel, box), turn_.full());
        }
      }
      end_stage();
    }
  }

  __device__ __forceinline__ void load_along_rows(const GemmTile& tile) {
    const int steps = (tile.end - tile.begin + kPanel - 1) / kPanel;
    const int first_row = thread() / 16;
    const int32_t col = tile.row + thread() % 16 * kPerVector;
    const T* from = row_of<T>(job_.rows, 0) + col;
    const bool is_inside = col < job_.rows.cols;
    int32_t tokens[kGathered];
    const auto look_up = [&](int32_t top) {
#pragma unroll
      for (int i = 0; i < kGathered; ++i) {
        const int32_t row = top + first_row + 8 * i;
        tokens[i] = is_inside && row < tile.end ? job_.schedule.tokens[row] : -1;
      }
    };
    look_up(tile.begin);
    if (steps == 0) {
      begin_stage({tile, 0}, true, 0);
      end_stage();
    }
#pragma unroll 1
    for (int32_t top = tile.begin; top < tile.end; top += kPanel) {
      const bool is_whole = tile.end - top >= kPanel;
      begin_stage({tile, steps}, top == tile.begin, is_whole ? kBytesOfB : 0);
      if (!is_whole) {
        copy_last_rows(tile, top);
      } else if (leads()) {
        load_b([&](int panel) { return Corner{tile.col + panel * kPanel, top, 0}; });
      }
      const SharedAddress to =
          turn_.a() + thread() % 16 / 8 * kPanelBytes + swizzled(first_row, thread() % 8);
#pragma unroll
      for (int i = 0; i < kGathered; ++i) {
        copy_async(to + 8 * i * kRowBytes, from + greater(tokens[i], 0) * job_.rows.stride,
                   tokens[i] >= 0);
      }
      end_stage();
      look_up(top + kPanel);
    }
  }

  /// The copy engine would run on into the next expert's rows, and zero times NaN is NaN.
  __device__ __forceinline__ void copy_last_rows(const GemmTile& tile, int32_t top) const {
    const int vector = thread() % kWarp;
    const int32_t col = tile.col + vector * kPerVector;
    const T* from = row_of<T>(job_.right, top) + col;
#pragma unroll 4
    for (int row = thread() / kWarp; row < kPanel; row += kGroupThreads / kWarp) {
      copy_async(turn_.b() + vector / 8 * kPanelBytes + swizzled(row, vector % 8),
                 from + row * job_.right.stride, top + row < tile.end && col < job_.right.cols);
    }
  }

  const Maps& maps_;
  const Launch& launch_;
  const GemmJob& job_;
  Turn turn_;
  bool shares_ = false;
};

}  // namespace tokenyard::detail::cuda::sm90
