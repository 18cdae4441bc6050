// This multiplies packed weights by a few inputs, and dequantises them in registers. The inputs are
// widened once, and put in the order in which the codes come out.
#pragma once

#include "cpu/simd/formats.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/stream.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This holds a stretch of K of some inputs.
struct WideInputs {
  alignas(kCacheLine) float values[kRegisterInputs][PackedArgs::kMostColumns + kMostLanes];
  float* out[kRegisterInputs];
  int count;
  int col;
  int size_k;
  int first_block;
  int blocks;
  uint8_t block_of_run[PackedArgs::kMostColumns / kRun];
};

/// The row that is fetched lies this far ahead of the one that is multiplied.
constexpr int kRowsAhead = 8;

/// This adds the products of kRows rows to their places in `in.out`.
template <class Codes, int kRows, int kInputs>
void stream_packed_rows(const PackedArgs& weight, int row, const WideInputs& in, int place) {
  if constexpr (kInputs > 1) {
    if (in.count < kInputs)
      return stream_packed_rows<Codes, kRows, kInputs - 1>(weight, row, in, place);
  }
  constexpr int kRunBytes = Codes::Code::kRunBytes;
  const int first_block = in.first_block;
  const int blocks = in.blocks;
  RowScales scales[kRows];
  for (int r = 0; r < kRows; ++r) scales[r].read(weight, row + r, first_block, blocks);
  const int64_t stride = weight.stride;
  const uint8_t* codes = weight.codes + row * stride + in.col / kRun * kRunBytes;
  const int64_t scale_ahead = RowScales::first_of(weight, int64_t{row} + kRowsAhead) + first_block;
  for (int64_t i = 0; i < kRows * blocks; i += kCacheLine / 2) {
    prefetch(weight.scales, (scale_ahead + i) * weight.widener.bytes);
    if (weight.zeros != nullptr) prefetch(weight.zeros, scale_ahead + i);
  }

  constexpr int kSums = kRows * kInputs;
  const auto add_run = [&](Floats* accumulators, int64_t run) __attribute__((always_inline)) {
    const int64_t block = in.block_of_run[run];
    for (int line = 0; line < kRows * kRunBytes; line += kCacheLine)
      prefetch(codes, kRowsAhead * stride + run * kRows * kRunBytes + line);
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      const Codes format(scales[r], block);
#pragma GCC unroll 4
      for (int col = 0; col < kRun; col += 2 * kLanes) {
        Floats first;
        Floats second;
        format.at(codes + r * stride + run * kRunBytes, col, first, second);
#pragma GCC unroll 4
        for (int i = 0; i < kInputs; ++i) {
          const float* x = in.values[i] + run * kRun + col;
          Floats& sum = accumulators[r * kInputs + i];
          sum = multiply_add(second, load<Floats>(x + kLanes),
                             multiply_add(first, load<Floats>(x), sum));
        }
      }
    }
  };
  Floats accumulators[kSums] = {};
  const int64_t runs = in.size_k / kRun;
  if constexpr (Codes::kAppliesFactor) {
    for (int64_t run = 0; run < runs; ++run) add_run(accumulators, run);
  } else {
    for (int64_t block = 0, run = 0; block < blocks; ++block) {
      Floats own[kSums] = {};
      for (; run < runs && in.block_of_run[run] == block; ++run) add_run(own, run);
#pragma GCC unroll 16
      for (int i = 0; i < kSums; ++i)
        accumulators[i] =
            multiply_add(own[i], splat(scales[i / kInputs].factor(block)), accumulators[i]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kSums; ++i)
    in.out[i % kInputs][place + i / kInputs] += total<float>(accumulators[i]) * Codes::kGain;
}

/// This puts the even columns of each 2 * kLanes before the odd ones. Zips repeat after one more
/// round.
inline void unzip_columns(float* values, int count) {
  for (int col = 0; col < count; col += 2 * kLanes) {
    auto first = load<Floats>(values + col);
    auto second = load<Floats>(values + col + kLanes);
    for (int round = 1; round < kLanes; round *= 2) zip(first, second);
    store(values + col, first);
    store(values + col + kLanes, second);
  }
}

template <class Codes>
void stream_packed(const PackedArgs& weight, int first_row, const Widener& inputs,
                   const StreamArgs& args) {
  constexpr int kRows = 4;
  WideInputs in;
  for (int input = 0; input < args.count; input += kRegisterInputs) {
    in.count = smaller(args.count - input, kRegisterInputs);
    for (int i = 0; i < in.count; ++i) {
      in.out[i] = args.out[input + i];
      __builtin_memset(in.out[i], 0, args.outputs * sizeof(float));
    }
    for (in.col = 0; in.col < args.size_k; in.col += in.size_k) {
      in.size_k = smaller(static_cast<int>(args.size_k - in.col), PackedArgs::kMostColumns);
      in.first_block = in.col / weight.block_cols;
      in.blocks = (in.col + in.size_k - 1) / weight.block_cols - in.first_block + 1;
      BlockOfRun blocks(weight, in.col);
      for (int run = 0; run < in.size_k / kRun; ++run) in.block_of_run[run] = blocks.next();
      for (int i = 0; i < in.count; ++i) {
        inputs.to_floats(
            static_cast<const char*>(args.in[input + i]) + int64_t{in.col} * inputs.bytes,
            in.values[i], in.size_k);
        if constexpr (Codes::Code::kPerByte == 2) unzip_columns(in.values[i], in.size_k);
      }
      int place = 0;
      for (; place + kRows <= args.outputs; place += kRows)
        stream_packed_rows<Codes, kRows, kRegisterInputs>(weight, first_row + place, in, place);
      for (; place < args.outputs; ++place)
        stream_packed_rows<Codes, 1, kRegisterInputs>(weight, first_row + place, in, place);
    }
  }
}

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
