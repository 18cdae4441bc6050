#include "cpu/formats/dequantize.h"

#include <array>

#include "cpu/runtime/convert.h"

namespace tokenyard::detail::cpu {

Dequantizer::Dequantizer(const Isa& isa, const Packed& packed, int64_t expert)
    : isa_(isa), packed_(packed), expert_(expert) {
  const DType dtype = packed.scales.dtype;
  const int64_t first = packed.first_scale(expert);
  args_ = {.codes = packed.codes_of(expert, 0),
           .stride = packed.codes.stride,
           .scales = static_cast<const uint8_t*>(address_of(packed.scales, 0, first)),
           .zeros = packed.zeros != nullptr ? packed.zeros + first : nullptr,
           .row_scales = packed.row_scales != nullptr
                             ? packed.row_scales + expert * packed.row_scale_stride
                             : nullptr,
           .scale_stride = packed.scales.stride,
           .widener = {dtype == DType::kByte
                           ? isa.kernels->byte_scales.of[static_cast<int>(packed.format)]
                           : isa.rows(dtype).to_floats,
                       static_cast<int>(size_of(dtype))},
           .row_shift = packed.row_shift,
           .col_shift = packed.col_shift};
}

void Dequantizer::dequantize(int32_t row, int32_t col, int count, DType dtype, void* out) const {
  constexpr int kStep = simd::PackedArgs::kMostColumns;
  const bool has_whole_runs = packed_.is_regular && (col | count) % kRun == 0;
  for (int done = 0; done < count; done += kStep) {
    const int size = lesser(count - done, kStep);
    void* to = static_cast<char*>(out) + done * size_of(dtype);
    if (has_whole_runs) {
      isa_.products(dtype).dequantize.of[static_cast<int>(packed_.format)](args_, row, col + done,
                                                                           size, to);
      continue;
    }
    std::array<float, kStep> values;
    packed_.dequantize(
        expert_, row, col + done, size, [](auto value) { return widen(value); },
        [&](int i, float value) { values[i] = value; });
    isa_.rows(dtype).from_floats(values.data(), to, size);
  }
}

}  // namespace tokenyard::detail::cpu
