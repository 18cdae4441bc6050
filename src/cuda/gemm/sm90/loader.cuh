// The warpgroup that walks a block's tiles and fills the stages.
//
// The copy engine cannot gather, so all threads copy a gathered operand, and swizzle it by hand.
// Two blocks whose tiles have the same B each load half of it, for both.
//
// Ordinary instructions are slow to issue while the tensor cores are busy, so a step must take few:
// each warp asks for one panel of B, and a gathered address is a single multiplication.
#pragma once

#include <cstdint>

#include "cuda/gemm/sm90/claims.cuh"
#include "cuda/gemm/sm90/codes.cuh"

namespace tokenyard::detail::cuda::sm90 {

template <class T, Epilogue kEpilogue, bool kAcrossB, bool kIsPacked>
class Loader {
 public:
  static constexpr bool kGathers = kEpilogue != Epilogue::kLinear;
  /// What fills a stage; see end_stage().
  static constexpr int kArrivals = kGathers ? kGroupThreads + 1 : kLoadingWarps;

  /// `warp` must be known to be the same in all lanes.
  __device__ Loader(const Maps& maps, const Launch& launch, int warp)
      : maps_(maps),
        order_(launch.order),
        job_(launch.job),
        warp_(warp),
        count_(uniform(order_.count(job_.schedule))),
        claims_(job_.schedule.claimed, (count_ + 1) / kCluster),
        codes_(maps, job_, turn_.base, warp) {}

  __device__ __forceinline__ void run() {
    for (uint32_t pair = Claims::first(); pair * kCluster < count_; pair = claims_.next()) {
      // Lane 1 finds the partner's tile. With an odd count, the last block takes that one again,
      // without any rows.
      const uint32_t index = pair * kCluster + blockIdx.x % kCluster;
      const GemmTile found = order_.tile(job_.schedule, lesser(index ^ lane() % 2, count_ - 1));
      const GemmTile tile{uniform(found.expert), uniform(found.begin),
                          uniform(index < count_ ? found.end : found.begin), uniform(found.row),
                          uniform(found.col)};
      shares_ = shuffle(found.expert, 1) == tile.expert && shuffle(found.col, 1) == tile.col;
      if constexpr (kEpilogue == Epilogue::kWeightGradient) {
        load_along_rows(tile);
      } else {
        load_rows(tile);
      }
    }
    send_ticket({{-1}, 0});
    // The partner's last arrivals at this block's `empty` barriers may still be in flight. A
    // cluster barrier does not wait for them, and one that lands after the block has left kills the
    // context.
#pragma unroll 1
    for (int i = 1; i < turn_.kRing; ++i, turn_.advance()) turn_.await_empty();
    await_copies<0>();
  }

 private:
  static constexpr int kPerVector = 8;
  /// The steps that an atomic's round trip takes.
  static constexpr int kClaimLead = 2;
  static constexpr int kGathered = kBytesOfA / 16 / kGroupThreads;  // vectors of each thread

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  /// Goes with the next stage, which is empty if there are no steps.
  __device__ __forceinline__ void send_ticket(const Ticket& ticket) {
    turn_.await_empty();
    if (thread() == 0) shared().tickets[turn_.slot()] = ticket;
    if (ticket.steps == 0) end_stage(0);
  }

  __device__ __forceinline__ void begin_tile(const GemmTile& tile, int steps) {
    steps_to_claim_ = steps - kClaimLead;
    if (steps_to_claim_ <= 0) claims_.claim();
    send_ticket({tile, steps});
  }

  __device__ __forceinline__ void begin_step() {
    if (--steps_to_claim_ == 0) claims_.claim();
    turn_.await_empty();
  }

  /// `bytes` come from the copy engines. They may land before they are expected.
  __device__ __forceinline__ void end_stage(int bytes) {
    if (kGathers) turn_.full().arrive_after_copies();
    // Without gathers every warp arrives even so, or one could fall a whole lap behind.
    if (kGathers ? thread() == 0 : lane() == 0)
      turn_.full().arrive_expecting(warp_ == 0 ? bytes : 0);
    turn_.advance();
  }

  /// This warp's panel.
  __device__ __forceinline__ void load_b(const CUtensorMap& map, Corner at) const {
    const SharedAddress to = turn_.b() + warp_ * kPanelBytes;
    if (!shares_) {
      if (elect()) load_box(to, map, at, turn_.full());
    } else if (warp_ % 2 == blockIdx.x % 2) {
      if (elect()) load_box_for_pair(to, map, at, turn_.full());
    }
  }

  /// A token of -1 gives zeros.
  __device__ __forceinline__ void gather(SharedAddress to, const T* column, int32_t token,
                                         bool is_inside) const {
    const auto stride = static_cast<int32_t>(job_.rows.stride * sizeof(T));
    copy_async(to, rows_on(column, token, stride), is_inside && token >= 0);
  }

  __device__ __forceinline__ void load_rows(const GemmTile& tile) {
    const int steps =
        (job_.size_k() + kPanel - 1) / kPanel + (job_.low_size_k() + kPanel - 1) / kPanel;
    const int panels = (tile.end - tile.begin + kPanel - 1) / kPanel;  // of A, that have rows
    const int32_t output = TileOutputs(job_, tile).at(warp_ * kPanel);
    if (kIsPacked && job_.size_k() > 0) codes_.prefetch_scales(tile.expert, output);
    const int first_row = thread() / 8;
    const int col = thread() % 8 * kPerVector;
    const uint32_t place = swizzled(first_row, thread() % 8);
    // Decoding takes some of our registers, so the eight lanes that share these rows then hold one
    // each.
    int32_t tokens[kGathered];
#pragma unroll
    for (int i = 0; kGathers && i < (kIsPacked ? 1 : kGathered); ++i) {
      const int32_t row = tile.begin + first_row + 16 * (kIsPacked ? lane() % 8 : i);
      tokens[i] = row < tile.end ? job_.schedule.tokens[row] : -1;
    }
    const T* column = row_of<T>(job_.rows, 0) + col;
    const auto corner_of_b = [&](int32_t first_k) {
      return kAcrossB ? Corner{output, first_k, tile.expert} : Corner{first_k, output, tile.expert};
    };
    // The warps that have no panel of B to ask for in a pair take those of A.
    const auto load_a = [&](const CUtensorMap& map, int32_t first_k) {
      if (warp_ % 2 != blockIdx.x % 2 && warp_ / 2 < panels && elect()) {
        load_box(turn_.a() + warp_ / 2 * kPanelBytes, map,
                 {first_k, tile.begin + warp_ / 2 * kPanel, 0}, turn_.full());
      }
    };

    begin_tile(tile, steps);
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.size_k(); first_k += kPanel, column += kPanel) {
      begin_step();
      kIsPacked ? codes_.load_ahead(tile.expert, output, first_k)
                : load_b(maps_.b, corner_of_b(first_k));
      if (!kGathers) load_a(maps_.rows, first_k);
#pragma unroll
      for (int i = 0; kGathers && i < kGathered; ++i) {
        if (i == kGathered / 2 && panels < 2) break;
        gather(turn_.a() + place + 16 * i * kRowBytes, column,
               kIsPacked ? shuffle(tokens[0], lane() / 8 * 8 + i) : tokens[i],
               first_k + col < job_.size_k());
      }
      end_stage((kIsPacked ? 0 : kBytesOfB) + (kGathers ? 0 : panels * kPanelBytes));
    }
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.low_size_k(); first_k += kPanel) {
      begin_step();
      load_b(maps_.low_b, corner_of_b(first_k));
      load_a(maps_.low_rows, first_k);
      end_stage(kBytesOfB + panels * kPanelBytes);
    }
    if constexpr (kEpilogue == Epilogue::kActivateBackward) load_pre(tile, panels);
  }

  /// The pre-activation follows through the same ring, a stage for each panel of the activation.
  __device__ __forceinline__ void load_pre(const GemmTile& tile, int panels) {
#pragma unroll 1
    for (int32_t col = tile.col; col < tile.col + kTileSums; col += kPanel) {
      const int boxes = col >= job_.width() ? 0 : job_.is_gated() ? 2 : 1;
      turn_.await_empty();
      if (warp_ / 2 < panels && warp_ % 2 < boxes && elect()) {
        load_box(turn_.b() + warp_ * kPanelBytes, maps_.pre,
                 pre_corner(job_, col, tile.begin + warp_ / 2 * kPanel, warp_ % 2), turn_.full());
      }
      end_stage(panels * boxes * kPanelBytes);
    }
  }

  __device__ __forceinline__ void load_along_rows(const GemmTile& tile) {
    const int32_t col = tile.row + thread() % 16 * kPerVector;
    const T* column = row_of<T>(job_.rows, 0) + col;
    const uint32_t place = thread() % 16 / 8 * kPanelBytes + swizzled(thread() / 16, thread() % 8);
    // A lane holds the token of one of its warp's 16 rows, for each step of a batch. The next
    // batch's are loaded meanwhile.
    constexpr int kBatch = 4;
    int32_t later[kBatch];
    const auto look_up = [&](int32_t top) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int32_t row = top + i * kPanel + thread() / 16 + lane() % 8 * 8;
        later[i] = row < tile.end ? job_.schedule.tokens[row] : -1;
      }
    };
    look_up(tile.begin);
    begin_tile(tile, (tile.end - tile.begin + kPanel - 1) / kPanel);
    for (int32_t top = tile.begin; top < tile.end;) {
      int32_t tokens[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) tokens[i] = later[i];
      look_up(top + kBatch * kPanel);
#pragma unroll 1
      for (int step = 0; step < kBatch && top < tile.end; ++step, top += kPanel) {
        int32_t own[kGathered];
#pragma unroll
        for (int i = 0; i < kGathered; ++i) own[i] = shuffle(tokens[0], lane() / 16 * 16 + i);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) tokens[i - 1] = tokens[i];
        const bool is_whole = tile.end - top >= kPanel;
        begin_step();
        is_whole ? load_b(maps_.b, {tile.col + warp_ * kPanel, top, 0}) : copy_last_rows(tile, top);
#pragma unroll
        for (int i = 0; i < kGathered; ++i)
          gather(turn_.a() + place + 8 * i * kRowBytes, column, own[i], col < job_.rows.cols);
        end_stage(is_whole ? kBytesOfB : 0);
      }
    }
  }

  /// The copy engine would run on into the next expert's rows, and zero times NaN is NaN.
  __device__ __forceinline__ void copy_last_rows(const GemmTile& tile, int32_t top) const {
    const int32_t col = tile.col + lane() * kPerVector;
    const int rows = col < job_.right.cols ? tile.end - top : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * warp_ + half;
      const SharedAddress to = turn_.b() + lane() / 8 * kPanelBytes + swizzled(first, lane() % 8);
      const T* from = row_of<T>(job_.right, top + first) + col;
#pragma unroll
      for (int i = 0; i < 8; ++i, from += 8 * job_.right.stride)
        copy_async(to + 8 * i * kRowBytes, from, first + 8 * i < rows);
    }
  }

  const Maps& maps_;
  const TileOrder& order_;
  const GemmJob& job_;
  int warp_;
  uint32_t count_;
  Claims claims_;
  Turn<kIsPacked> turn_;
  CodeLoader<kAcrossB> codes_;
  bool shares_ = false;
  int steps_to_claim_ = 0;
};

}  // namespace tokenyard::detail::cuda::sm90
