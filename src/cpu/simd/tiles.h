// This multiplies lines by a panel in AMX's tile registers. Each tile is 16 rows of 16 words. Tiles
// 0 to 3 hold accumulators, 4 and 5 lines, and 6 and 7 strips.
#pragma once

#include "cpu/simd/fetcher.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

constexpr int kTileLines = 2 * kStrip;

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

/// GCC's tile loads do not say that they read memory.
inline void order_memory() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }

/// This multiplies one or two tiles of lines by one or two strips from `col` on.
template <bool kIsTall, bool kIsWide>
void multiply_tiles(const PanelArgs& args, int col, Fetcher& fetcher) {
  const int64_t sums_bytes = args.accumulator_stride * int64_t{sizeof(float)};
  float* const upper = static_cast<float*>(args.accumulators) + col;
  float* const lower = upper + kStrip * args.accumulator_stride;
  if (args.accumulates) {
    _tile_loadd(0, upper, sums_bytes);
    if (kIsWide) _tile_loadd(1, upper + kStrip, sums_bytes);
    if (kIsTall) _tile_loadd(2, lower, sums_bytes);
    if (kIsTall && kIsWide) _tile_loadd(3, lower + kStrip, sums_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const int64_t line_bytes = args.line_bytes;
  const int strip_stride = args.strip_stride;
  const char* lines = static_cast<const char*>(args.lines);
  const float* strip = static_cast<const float*>(args.panel) + col / kStrip * strip_stride;
  // Strips are loaded with the hint that leaves L1 to the lines, which all strips share.
  for (int left = args.size_k; left > 0;
       left -= kStrip, lines += kBytes, strip += kStrip * kStrip) {
    _tile_loadd(4, lines, line_bytes);
    _tile_stream_loadd(6, strip, kBytes);
    _tile_dpbf16ps(0, 4, 6);
    if (kIsWide) {
      _tile_stream_loadd(7, strip + strip_stride, kBytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (kIsTall) {
      _tile_loadd(5, lines + kStrip * line_bytes, line_bytes);
      _tile_dpbf16ps(2, 5, 6);
      if (kIsWide) _tile_dpbf16ps(3, 5, 7);
    }
    fetcher.step();
  }
  _tile_stored(0, upper, sums_bytes);
  if (kIsWide) _tile_stored(1, upper + kStrip, sums_bytes);
  if (kIsTall) _tile_stored(2, lower, sums_bytes);
  if (kIsTall && kIsWide) _tile_stored(3, lower + kStrip, sums_bytes);
}

template <bool kIsTall>
void multiply_strips(const PanelArgs& args) {
  Fetcher fetcher(args.upcoming,
                  multiples(args.width, 2 * kStrip) * multiples(args.size_k, kStrip));
  int col = 0;
  for (; col + kStrip < args.width; col += 2 * kStrip)
    multiply_tiles<kIsTall, true>(args, col, fetcher);
  if (col < args.width) multiply_tiles<kIsTall, false>(args, col, fetcher);
}

/// It leaves the tiles released, so that it shares no state with other libraries on the thread.
inline void multiply_panel_in_tiles(const PanelArgs& args) {
  static constexpr TileShapes kShapes;
  order_memory();
  _tile_loadconfig(&kShapes);
  args.count > kStrip ? multiply_strips<true>(args) : multiply_strips<false>(args);
  _tile_release();
  order_memory();
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
