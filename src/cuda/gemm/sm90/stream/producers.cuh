// These warps fill the wide-team kernel's stages.
#pragma once

#include <cstdint>

#include "cuda/common/scalars.cuh"
#include "cuda/formats/dequantize.cuh"
#include "cuda/gemm/sm90/stream/ring.cuh"

namespace tokenyard::detail::cuda::sm90::stream {

/// One warp claims a block's pieces, asks for their codes and writes the tickets.
template <class Format>
class Leader {
 public:
  __device__ Leader(const CUtensorMap& codes, const Launch& launch)
      : codes_(codes), launch_(launch), job_(launch.job), lookup_(launch, blockIdx.x) {}

  __device__ __forceinline__ void run() {
    for (Piece piece = lookup_.piece(); piece.expert >= 0;) piece = load(piece);
    // Whatever follows the second product must also follow the first.
    await_inputs();
#pragma unroll 1
    for (int i = 0; i < stage_.kCount; ++i, stage_.advance()) {
      stage_.await_empty();
      if (lane() == 0) stage_.ticket().count = stage_.ticket().entry = 0;
      stage_.has_ticket().arrive();
      report_finished(-1);
    }
  }

 private:
  /// This returns the next piece. It is claimed and looked up during the last steps, which hide
  /// that.
  __device__ __forceinline__ Piece load(const Piece& piece) {
    const auto k = static_cast<uint32_t>(job_.ids.cols);
    const int32_t slots[] = {lookup_.slots[0], lookup_.slots[1]};
    const int32_t rows[] = {output_at(job_, piece, 0), output_at(job_, piece, kOutputs / 2)};
    uint32_t sources[2];
    PendingFloat weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sources[i] = job_.is_first ? slots[i] / k : slots[i];
      if (!job_.is_first && slots[i] >= 0)
        weights[i].load(job_.weights, slots[i] / k, slots[i] % k);
    }
    const int32_t entry = uniform(entry_of(job_, piece));
    uint32_t claimed = 0;
    Piece next{};
#pragma unroll 1
    for (int32_t step = 0; step < launch_.steps; ++step, stage_.advance()) {
      const auto is_from_end = [&](int steps) { return step == greater(launch_.steps - steps, 0); };
      stage_.await_empty();
      Ticket& ticket = stage_.ticket();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        ticket.sources[lane() + i * kWarp] = sources[i];
        if (!elect()) continue;
        load_box(stage_.codes() + i * stage_.kCodeBytes / 2, codes_,
                 {step * stage_.kRowCodeBytes, rows[i], entry}, stage_.full());
      }
      if (lane() == 0)
        ticket.count = piece.count, ticket.team = piece.team, ticket.step = step,
        ticket.entry = entry;
      stage_.has_ticket().arrive();
      report_finished(is_from_end(1) && job_.is_first ? piece.team : -1);
#pragma unroll 1
      for (int i = 0; step == 0 && i < 2; ++i) prefetch_scales(entry, i == 0 ? rows[0] : rows[1]);
      if (is_from_end(3) && lane() == 0)
        claimed = atomicAdd(job_.wide.claimed + (job_.is_first ? 0 : 1), 1);
      if (is_from_end(2)) lookup_ = {launch_, gridDim.x + uniform(claimed)};
      if (is_from_end(1)) {
#pragma unroll
        for (int i = 0; i < 2; ++i)
          ticket.members[lane() + i * kWarp] = {slots[i], weights[i].value(job_.weights.dtype)};
        next = lookup_.piece();
        if (lane() == 0) ticket.next = {next.expert, next.col, next.count, entry_of(job_, next)};
      }
      stage_.full().arrive_expecting(stage_.kCodeBytes / kWarp);
    }
    return next;
  }

  /// This asks L2 for all scales and zeros of half a piece.
  __device__ __forceinline__ void prefetch_scales(int32_t entry, int32_t first_row) const {
    const Packed& packed = job_.linear.packed;
    const int32_t end_row = first_row + lesser(kOutputs / 2, packed.rows - first_row);
    const auto size = static_cast<int32_t>(size_of(packed.scales.dtype));
#pragma unroll 1
    for (int32_t row = first_row + lane(); row < end_row;
         row += greater(kWarp, packed.block_rows)) {
      const int64_t start = ExpertScales::of_row(packed, row);
      if (Format::kInfo.has_row_scales && packed.row_scales != nullptr)
        prefetch_to_l2(packed.row_scales + entry * packed.row_scale_stride + row);
      prefetch_bytes(address_of(packed.scales, 0, entry * packed.scale_stride + start),
                     static_cast<int32_t>(packed.scales.cols) * size);
      if (Format::kInfo.has_zeros && packed.zeros != nullptr)
        prefetch_bytes(packed.zeros + entry * packed.zero_stride + start,
                       static_cast<int32_t>(packed.scales.cols));
    }
  }

  __device__ __forceinline__ static void prefetch_bytes(const void* start, int32_t count) {
#pragma unroll 1
    for (int32_t at = 0; at < count; at += kSectorBytes)
      prefetch_to_l2(static_cast<const char*>(start) + at);
  }

  /// A piece has been written once its last stage is empty again. `team` is that of the piece which
  /// ends in the stage's new use, or -1.
  __device__ __forceinline__ void report_finished(int32_t team) {
    if (static_cast<uint32_t>(lane()) != stage_.slot()) return;
    if (ending_ >= 0) publish(job_.wide.finished + ending_, job_.tile(kOutputs, 0).size);
    ending_ = team;
  }

  const CUtensorMap& codes_;
  const Launch& launch_;
  const StreamJob& job_;
  Stage<Format> stage_;
  Lookup lookup_;
  int32_t ending_ = -1;  // Lane i keeps it for stage i.
};

/// The rows of missing members keep what they held, and their accumulators are not used.
template <class Format>
__device__ __forceinline__ void gather_inputs(const StreamJob& job, int warp) {
  const int vector = lane() % 16;
  const auto stride = static_cast<uint32_t>(job.in.stride / 8);
  for (Stage<Format> stage(warp);; stage.advance(kGatheringWarps)) {
    stage.await_ticket();
    const Ticket& ticket = stage.ticket();
    const int count = ticket.count;
    if (count == 0) return;
    if (!job.is_first && ticket.step < kGatheringWarps)
      await_published(job.wide.finished + ticket.team, static_cast<uint32_t>(job.in.cols));
    const uint4* column = static_cast<const uint4*>(job.in.data) + ticket.step * 16 + vector;
    const SharedAddress box = stage.inputs() + vector / 8 * kBoxBytes;
#pragma unroll 1
    for (int first = 0; first < count; first += kGroupSlots) {
      uint32_t sources[kGroupSlots / 2];
#pragma unroll
      for (int i = 0; i < kGroupSlots / 2; ++i)
        sources[i] = ticket.sources[first + 2 * i + lane() / 16];
#pragma unroll
      for (int i = 0; i < kGroupSlots / 2; ++i) {
        const int member = 2 * i + lane() / 16;
        if (first + member >= count) continue;
        copy_async(box + first * kRowBytes + swizzled(member, vector % 8),
                   column + uint64_t{sources[i]} * stride, true);
      }
    }
    // A consumer that ran this fence itself would wait there for its scales.
    commit_copies();
    await_copies<0>();
    fence_async_proxy();
    stage.full().arrive();
  }
}

}  // namespace tokenyard::detail::cuda::sm90::stream
