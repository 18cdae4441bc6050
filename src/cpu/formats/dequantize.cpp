#include "cpu/formats/dequantize.h"

#include <array>

namespace tokenyard::detail::cpu {

Dequantizer::Dequantizer(const Isa& isa, const Packed& packed, int64_t expert)
    : isa_(isa), packed_(packed) {
  const DType dtype = packed.scales.dtype;
  args_ = {.codes = packed.codes_of(expert, 0),
           .stride = packed.codes.stride,
           .scales = static_cast<const uint8_t*>(packed.scales_of(expert)),
           .zeros = packed.zeros_of(expert),
           .row_scales = packed.row_scales_of(expert),
           .scale_stride = packed.scales.stride,
           .widener = {dtype == DType::kByte
                           ? isa.kernels->byte_scales.of[static_cast<int>(packed.format)]
                           : isa.rows(dtype).to_floats,
                       static_cast<int>(size_of(dtype))},
           .block_rows = packed.block_rows,
           .block_cols = packed.block_cols};
}

int32_t Dequantizer::quick_cols() const {
  const bool has_two_scales =
      Formats::kInfos.at(static_cast<size_t>(packed_.format)).has_two_scales_per_run();
  const bool suits_runs =
      has_two_scales ? packed_.block_cols == kRun / 2
                     : packed_.block_cols % kRun == 0 || packed_.block_cols >= packed_.cols;
  return suits_runs ? packed_.cols / kRun * kRun : 0;
}

int32_t Dequantizer::streamed_cols() const {
  const bool suits_lanes = packed_.block_cols % 8 == 0 || packed_.block_cols >= packed_.cols;
  return packed_.codes_per_byte == 2 && suits_lanes ? packed_.cols : quick_cols();
}

void Dequantizer::dequantize(int32_t row, int32_t col, int count, DType dtype, void* out) const {
  constexpr int kStep = simd::PackedArgs::kMostColumns;
  const auto format = static_cast<int>(packed_.format);
  const int quick = col % kRun == 0 && quick_cols() > 0 ? count / kRun * kRun : 0;
  for (int done = 0, size = 0; done < count; done += size) {
    size = lesser((done < quick ? quick : count) - done, kStep);
    void* to = static_cast<char*>(out) + done * size_of(dtype);
    if (done < quick) {
      isa_.products(dtype).dequantize.of[format](args_, row, col + done, size, to);
    } else {
      std::array<float, kStep + simd::kMostLanes> values;
      isa_.kernels->dequantize_any.of[format](args_, row, col + done, size, values.data());
      isa_.rows(dtype).from_floats(values.data(), to, size);
    }
  }
}

}  // namespace tokenyard::detail::cpu
