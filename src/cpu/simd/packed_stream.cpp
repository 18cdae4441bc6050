// This multiplies packed weights by a few inputs, and dequantises them in registers. It compiles
// apart from the other kernels, with options of its own.
#include <type_traits>

#include "cpu/simd/byte_stream.h"
#include "cpu/simd/kernels.h"
#include "cpu/simd/nibble_stream.h"

namespace tokenyard::detail::simd::TOKENYARD_ISA {

/// This adds the products of kRows rows to `place` of each of `out`.
template <int kRows, int kInputs, class Rows>
void stream_packed_rows(const PackedArgs& weight, const Rows& rows, int row, const Stretch& in,
                        float* const* out, int place) {
  if constexpr (kInputs > 1) {
    if (in.count < kInputs)
      return stream_packed_rows<kRows, kInputs - 1>(weight, rows, row, in, out, place);
  }
  RowScales scales[kRows];
  for (int r = 0; r < kRows; ++r) scales[r].read(weight, row + r, in.first_block, in.blocks);
  const int64_t ahead = RowScales::first_of(weight, int64_t{row} + kRowsAhead) + in.first_block;
  for (int64_t i = 0; i < kRows * in.blocks; i += kCacheLine / 2) {
    prefetch(weight.scales, (ahead + i) * weight.widener.bytes);
    if (weight.zeros != nullptr) prefetch(weight.zeros, ahead + i);
  }
  Floats sums[kRows * kInputs] = {};
  rows.template add<kRows, kInputs>(row, scales, sums);
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kInputs; ++i)
    out[i % kInputs][place + i / kInputs] += total<float>(sums[i]) * Rows::kGain;
}

template <class Format>
void stream_packed(const PackedArgs& weight, int first_row, const Widener& inputs,
                   const StreamArgs& args) {
  using Rows = std::conditional_t<Format::kPerByte == 2, NibbleRows<Format>,
                                  ByteRows<typename Format::Code>>;
  constexpr int kRows = 4;
  Stretch in;
  for (int input = 0; input < args.count; input += kRegisterInputs) {
    float* const* out = args.out + input;
    in.count = smaller(args.count - input, kRegisterInputs);
    for (int i = 0; i < in.count; ++i) __builtin_memset(out[i], 0, args.outputs * sizeof(float));
    for (in.col = 0; in.col < args.size_k; in.col += in.size_k) {
      in.size_k = smaller(static_cast<int>(args.size_k - in.col), PackedArgs::kMostColumns);
      in.first_block = in.col / weight.block_cols;
      in.blocks = (in.col + in.size_k - 1) / weight.block_cols - in.first_block + 1;
      for (int i = 0; i < in.count; ++i) {
        inputs.to_floats(
            static_cast<const char*>(args.in[input + i]) + int64_t{in.col} * inputs.bytes,
            in.values[i], in.size_k);
      }
      const Rows rows(weight, in);
      int place = 0;
      for (; place + kRows <= args.outputs; place += kRows)
        stream_packed_rows<kRows, kRegisterInputs>(weight, rows, first_row + place, in, out, place);
      for (; place < args.outputs; ++place)
        stream_packed_rows<1, kRegisterInputs>(weight, rows, first_row + place, in, out, place);
    }
  }
}

constexpr PackedStreams kPackedStreams =
    by_format(Formats{}, []<class F>(F) { return &stream_packed<F>; });

}  // namespace tokenyard::detail::simd::TOKENYARD_ISA
