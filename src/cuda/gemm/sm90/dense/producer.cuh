// The producer warpgroup walks a block's tiles and fills the stages.
//
// TMA cannot gather, so all threads copy a gathered operand, and swizzle it by hand. Two blocks
// whose tiles have the same B each load half of it, for both.
//
// Ordinary instructions are slow to issue while the tensor cores are busy, so a step must take few:
// each warp asks for one box of B, and a gathered address is a single multiplication.
#pragma once

#include "cuda/gemm/sm90/dense/claims.cuh"
#include "cuda/gemm/sm90/dense/fp8.cuh"

namespace tokenyard::detail::cuda::sm90::dense {

template <class T, Epilogue kEpilogue, bool kMnMajorB, bool kIsFp8>
class Producer {
 public:
  static constexpr bool kGathers = kEpilogue != Epilogue::kLinear;
  /// So many arrivals fill a stage. end_stage() makes them.
  static constexpr int kArrivals = kIsFp8     ? kWarpgroupThreads + kProducerWarps
                                   : kGathers ? kWarpgroupThreads + 1
                                              : kProducerWarps;

  /// `warp` must be known to be the same in all lanes.
  __device__ Producer(const Maps& maps, const Launch& launch, int warp)
      : maps_(maps),
        order_(launch.order),
        job_(launch.job),
        warp_(warp),
        count_(uniform(order_.count(job_.schedule))),
        claims_(job_.schedule.claimed, (count_ + 1) / kCluster) {}

  __device__ __forceinline__ void run() {
    for (uint32_t pair = Claims::first(); pair * kCluster < count_; pair = claims_.next()) {
      // Lane 1 finds the partner's tile. With an odd count, the last block takes that one again,
      // without any rows.
      const uint32_t index = pair * kCluster + blockIdx.x % kCluster;
      const GemmTile found = order_.tile(job_.schedule, lesser(index ^ lane() % 2, count_ - 1));
      const GemmTile tile{uniform(found.expert), uniform(found.begin),
                          uniform(index < count_ ? found.end : found.begin), uniform(found.row),
                          uniform(found.col)};
      multicasts_ = shuffle(found.expert, 1) == tile.expert && shuffle(found.col, 1) == tile.col;
      if constexpr (kEpilogue == Epilogue::kWeightGradient) {
        load_along_rows(tile);
      } else {
        load_rows(tile);
      }
    }
    send_descriptor({{-1}, 0});
    // The partner's last arrivals at this block's `empty` barriers may still be in flight. A
    // cluster barrier does not wait for them, and one that lands after the block has left kills the
    // context.
#pragma unroll 1
    for (int i = 1; i < State::kStages; ++i, state_.advance()) state_.await_empty();
    await_copies<0>();
  }

 private:
  static constexpr int kPerVector = 8;
  /// An atomic's round trip takes so many steps.
  static constexpr int kClaimLead = 2;
  // Each thread gathers so many vectors.
  static constexpr int kGathered = kBytesOfA / 16 / kWarpgroupThreads;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  /// It goes with the next stage, which is empty if there are no steps.
  __device__ __forceinline__ void send_descriptor(const TileDescriptor& descriptor) {
    state_.await_empty();
    state_.describe(descriptor);
    if (descriptor.steps == 0) end_stage(0);
  }

  __device__ __forceinline__ void begin_tile(const GemmTile& tile, int steps) {
    steps_to_claim_ = steps - kClaimLead;
    if (steps_to_claim_ <= 0) claims_.claim();
    send_descriptor({tile, steps});
  }

  __device__ __forceinline__ void begin_step() {
    if (--steps_to_claim_ == 0) claims_.claim();
    state_.await_empty();
  }

  /// `bytes` come from TMA. They may land before they are expected.
  __device__ __forceinline__ void end_stage(int bytes) {
    if (kGathers || kIsFp8) state_.full().arrive_after_copies();
    // Without gathers every warp arrives even so, or one could fall a whole lap behind.
    if (kGathers && !kIsFp8 ? thread() == 0 : lane() == 0)
      state_.full().arrive_expecting(warp_ == 0 ? bytes : 0);
    state_.advance();
  }

  /// This loads the warp's own box.
  __device__ __forceinline__ void load_b(const CUtensorMap& map, Coordinates at) const {
    const SharedAddress to = b_of(state_) + warp_ * kBoxBytes;
    if (!multicasts_) {
      if (elect()) load_box(to, map, at, state_.full());
    } else if (warp_ % 2 == blockIdx.x % 2) {
      if (elect()) multicast_box(to, map, at, state_.full());
    }
  }

  /// A token of -1 gives zeros.
  __device__ __forceinline__ void gather(SharedAddress to, const T* column, int32_t token,
                                         bool is_inside) const {
    const auto stride = static_cast<int32_t>(job_.rows.stride * sizeof(T));
    copy_async(to, rows_on(column, token, stride), is_inside && token >= 0);
  }

  __device__ __forceinline__ void load_rows(const GemmTile& tile) {
    const int steps = (job_.size_k() + kBox - 1) / kBox + (job_.low_size_k() + kBox - 1) / kBox;
    // So many boxes of A have rows.
    const int boxes_of_a = (tile.end - tile.begin + kBox - 1) / kBox;
    const int32_t output = job_.outputs_of(tile.col, kTileN).output(warp_ * kBox);
    const int first_row = thread() / 8;
    const int col = thread() % 8 * kPerVector;
    const uint32_t place = swizzled(first_row, thread() % 8);
    int32_t tokens[kGathered];
#pragma unroll
    for (int i = 0; kGathers && i < kGathered; ++i) {
      const int32_t row = tile.begin + first_row + 16 * i;
      tokens[i] = row >= tile.end ? -1 : kIsFp8 ? job_.source(row) : job_.schedule.tokens[row];
    }
    ScaleFeeder scales = kIsFp8 ? ScaleFeeder(job_, tile, output) : ScaleFeeder();
    const T* column = row_of<T>(job_.rows, 0) + col;
    const int32_t entry = uniform(job_.linear.entries.of(tile.expert));
    const auto box_of_b = [&](int32_t first_k, int32_t part) {
      return kMnMajorB ? Coordinates{output, first_k, part} : Coordinates{first_k, output, part};
    };
    // The warps that have no box of B to ask for in a pair take those of A.
    const auto load_a = [&](const CUtensorMap& map, int32_t first_k) {
      if (warp_ % 2 != blockIdx.x % 2 && warp_ / 2 < boxes_of_a && elect()) {
        load_box(a_of(state_) + warp_ / 2 * kBoxBytes, map,
                 {first_k, tile.begin + warp_ / 2 * kBox, 0}, state_.full());
      }
    };

    begin_tile(tile, steps);
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.size_k(); first_k += kBox, column += kBox) {
      begin_step();
      load_b(maps_.b, box_of_b(first_k, entry));
      if (!kGathers) load_a(maps_.rows, first_k);
#pragma unroll
      for (int i = 0; kGathers && i < kGathered; ++i) {
        if (i == kGathered / 2 && boxes_of_a < 2) break;
        gather(a_of(state_) + place + 16 * i * kRowBytes, column, tokens[i],
               first_k + col < job_.size_k());
      }
      if (kIsFp8) scales.feed(state_, job_.linear.packed, first_k / kBox, warp_);
      end_stage(kBytesOfB + (kGathers ? 0 : boxes_of_a * kBoxBytes));
    }
#pragma unroll 1
    for (int32_t first_k = 0; first_k < job_.low_size_k(); first_k += kBox) {
      begin_step();
      load_b(maps_.low_b, box_of_b(first_k, tile.expert));
      load_a(maps_.low_rows, first_k);
      end_stage(kBytesOfB + boxes_of_a * kBoxBytes);
    }
    if constexpr (kEpilogue == Epilogue::kActivateBackward) load_pre(tile, boxes_of_a);
  }

  /// The pre-activation follows through the same ring, a stage for each box of the activation.
  __device__ __forceinline__ void load_pre(const GemmTile& tile, int boxes_of_a) {
#pragma unroll 1
    for (int32_t col = tile.col; col < tile.col + kTileN; col += kBox) {
      const int boxes = col >= job_.width() ? 0 : job_.is_gated() ? 2 : 1;
      state_.await_empty();
      if (warp_ / 2 < boxes_of_a && warp_ % 2 < boxes && elect()) {
        load_box(b_of(state_) + warp_ * kBoxBytes, maps_.pre,
                 pre_box(job_, col, tile.begin + warp_ / 2 * kBox, warp_ % 2), state_.full());
      }
      end_stage(boxes_of_a * boxes * kBoxBytes);
    }
  }

  __device__ __forceinline__ void load_along_rows(const GemmTile& tile) {
    const int32_t col = tile.row + thread() % 16 * kPerVector;
    const T* column = row_of<T>(job_.rows, 0) + col;
    const uint32_t place = thread() % 16 / 8 * kBoxBytes + swizzled(thread() / 16, thread() % 8);
    // A lane holds the token of one of its warp's 16 rows, for each step of a batch. The next
    // batch's are loaded meanwhile.
    constexpr int kBatch = 4;
    int32_t later[kBatch];
    const auto look_up = [&](int32_t top) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int32_t row = top + i * kBox + thread() / 16 + lane() % 8 * 8;
        later[i] = row < tile.end ? job_.schedule.tokens[row] : -1;
      }
    };
    look_up(tile.begin);
    begin_tile(tile, (tile.end - tile.begin + kBox - 1) / kBox);
    for (int32_t top = tile.begin; top < tile.end;) {
      int32_t tokens[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) tokens[i] = later[i];
      look_up(top + kBatch * kBox);
#pragma unroll 1
      for (int step = 0; step < kBatch && top < tile.end; ++step, top += kBox) {
        int32_t own[kGathered];
#pragma unroll
        for (int i = 0; i < kGathered; ++i) own[i] = shuffle(tokens[0], lane() / 16 * 16 + i);
#pragma unroll
        for (int i = 1; i < kBatch; ++i) tokens[i - 1] = tokens[i];
        const bool is_whole = tile.end - top >= kBox;
        begin_step();
        is_whole ? load_b(maps_.b, {tile.col + warp_ * kBox, top, 0}) : copy_last_rows(tile, top);
#pragma unroll
        for (int i = 0; i < kGathered; ++i)
          gather(a_of(state_) + place + 8 * i * kRowBytes, column, own[i], col < job_.rows.cols);
        end_stage(is_whole ? kBytesOfB : 0);
      }
    }
  }

  /// TMA would run on into the next expert's rows, and zero times NaN is NaN.
  __device__ __forceinline__ void copy_last_rows(const GemmTile& tile, int32_t top) const {
    const int32_t col = tile.col + lane() * kPerVector;
    const int rows = col < job_.right.cols ? tile.end - top : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = 2 * warp_ + half;
      const SharedAddress to = b_of(state_) + lane() / 8 * kBoxBytes + swizzled(first, lane() % 8);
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
  State state_;
  bool multicasts_ = false;
  int steps_to_claim_ = 0;
};

}  // namespace tokenyard::detail::cuda::sm90::dense
