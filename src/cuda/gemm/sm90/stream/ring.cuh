// This is the wide-team kernel's work, and the ring of stages that it passes through.
#pragma once

#include <cstdint>

#include "core/gemm/stream_job.h"
#include "cuda/gemm/sm90/pipeline.cuh"

namespace tokenyard::detail::cuda::sm90::stream {

constexpr int kOutputs = kWideTeamOutputs;
/// Each consumer has 16 of a piece's outputs. A warp issues only about every fourth cycle, so a
/// scheduler needs four of them.
constexpr int kTeamWarps = kOutputs / 16;
/// These take the stages by turns. One more warp asks for the codes.
constexpr int kGatheringWarps = 3;
constexpr int kBlockThreads = (kTeamWarps + kGatheringWarps + 1) * kWarp;

constexpr int kTeamSlots = kWideTeamGroups * kGroupSlots;
/// A stage has a run of each row for each lane of a quad.
constexpr int kStageK = 4 * kRun;
static_assert(kTeamSlots == kBox && kStageK == 2 * kBox && kStageK == TeamOrder::kSize);

struct Launch {
  StreamJob job;
  uint32_t tiles;  // These cover the outputs.
  uint32_t most_pieces;
  int32_t steps;
};

/// A piece is a tile of outputs for one team. Blocks claim them in order, up to the first spare
/// one.
struct alignas(16) Piece {
  int32_t expert;  // It is -1 in a spare piece.
  int32_t col;     // This is the first column of the result.
  int32_t count;   // This counts the members.
  int32_t team;
};

/// A warp looks up a piece. Nothing waits for memory before piece() or `slots` is used.
class Lookup {
 public:
  /// These are the slots of the members `lane` and `lane + 32`, or -1.
  int32_t slots[2] = {-1, -1};

  __device__ __forceinline__ Lookup(const Launch& launch, uint32_t index) {
    if (index >= launch.most_pieces) return;
    team_ = static_cast<int32_t>(index / launch.tiles);
    const SlotGroup* team = launch.job.groups + int64_t{team_} * kWideTeamGroups;
    expert_ = team->expert;
    col_ = launch.job.tile(kOutputs, index % launch.tiles).first;
#pragma unroll
    for (int i = 0; i < 2; ++i)
      slots[i] = team[(lane() + i * kWarp) / kGroupSlots].slots[lane() % kGroupSlots];
  }

  [[nodiscard]] __device__ __forceinline__ Piece piece() const {
    const int count = __popc(ballot(slots[0] >= 0)) + __popc(ballot(slots[1] >= 0));
    return {uniform(expert_), col_, count, team_};
  }

 private:
  int32_t team_ = 0;
  int32_t expert_ = -1;
  int32_t col_ = 0;
};

/// This is where a piece's weights lie. A spare one's are expert 0's.
__device__ __forceinline__ int32_t entry_of(const StreamJob& job, const Piece& piece) {
  return job.linear.entries.of(greater(piece.expert, 0));
}

/// This is the weight's output in a row of a piece's codes. It may lie beyond the weight.
__device__ __forceinline__ int32_t output_at(const StreamJob& job, const Piece& piece, int row) {
  using Layout = Activation::Layout;
  const Layout layout = job.activation.layout;
  const bool is_up = layout == Layout::kHalves && row >= kOutputs / 2;
  return (layout == Layout::kInterleaved ? 2 : 1) * piece.col + row +
         (is_up ? static_cast<int32_t>(job.out.cols) - kOutputs / 2 : 0);
}

/// A ticket says what a stage is for. One warp looks it up for all the others.
struct Ticket {
  struct alignas(8) Member {
    int32_t slot;
    float weight;
  };
  /// This is what the consumers need of the next piece.
  struct alignas(16) Next {
    int32_t expert;
    int32_t col;
    int32_t count;
    int32_t entry;
  };

  // These serve the gathering warps. A count of 0 says that there are no more stages.
  int32_t count;
  int32_t team;
  int32_t step;
  uint32_t sources[kTeamSlots];
  int32_t entry;  // The consumers read this in a block's first stage.
  // These serve the consumers, in a piece's last stage.
  Member members[kTeamSlots];
  Next next;
};

/// This is one use of a stage. It holds two boxes of inputs, and then each output's codes as
/// they are stored.
template <class Format>
class Stage {
 public:
  static constexpr int kRowCodeBytes = kStageK * Format::kBits / 8;
  static constexpr int kCodeBytes = kOutputs * kRowCodeBytes;
  static constexpr int kBytes = 2 * kBoxBytes + kCodeBytes;
  /// Its three barriers and its ticket lie after all the stages.
  static constexpr int kExtraBytes = 32 + sizeof(Ticket);
  /// A sixth would fit for 4-bit codes, but would leave L1 too small for their scales.
  static constexpr int kCount = Format::kBits == 4 ? 5 : 4;
  static constexpr int kSharedBytes = kCount * (kBytes + kExtraBytes);

  static_assert(kCount > kGatheringWarps && kSharedBytes <= 227 << 10);

  /// The whole warp must make it.
  __device__ explicit Stage(uint32_t slot = 0)
      : base_(uniform(shared_address(shared_memory<char>()))), slot_(slot) {}

  [[nodiscard]] __device__ SharedAddress inputs() const { return base_ + slot_ * kBytes; }
  [[nodiscard]] __device__ SharedAddress codes() const { return inputs() + 2 * kBoxBytes; }
  [[nodiscard]] __device__ Barrier full() const {
    return {base_ + kCount * kBytes + slot_ * kExtraBytes};
  }
  [[nodiscard]] __device__ Barrier empty() const { return {full().address + 8}; }
  [[nodiscard]] __device__ Barrier has_ticket() const { return {full().address + 16}; }
  [[nodiscard]] __device__ uint32_t slot() const { return slot_; }
  [[nodiscard]] __device__ Ticket& ticket() const { return shared_at<Ticket>(full().address + 32); }

  __device__ __forceinline__ void await_ticket() const { has_ticket().wait(parity_); }
  __device__ __forceinline__ void await_full() const { full().wait(parity_); }
  __device__ __forceinline__ void await_empty() const { empty().wait(parity_ ^ 1); }

  __device__ __forceinline__ void advance(uint32_t stages = 1) {
    const bool wraps = slot_ + stages >= kCount;
    parity_ ^= wraps ? 1 : 0;
    slot_ += wraps ? stages - kCount : stages;
  }

 private:
  /// It is a multiple of 1,024 bytes, as the swizzle needs, because the kernel has no other.
  SharedAddress base_;
  uint32_t slot_;
  uint32_t parity_ = 0;
};

}  // namespace tokenyard::detail::cuda::sm90::stream
