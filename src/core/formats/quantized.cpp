#include "tokenyard/quantized.h"

#include <bit>
#include <optional>
#include <variant>

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {
namespace detail {
namespace {

/// This is the shift that divides any index below `size` by `block`, if there is one.
std::optional<uint8_t> shift_for(int32_t block, int32_t size) {
  if (block >= size) return 31;
  const auto bits = static_cast<uint32_t>(block);
  return std::has_single_bit(bits) ? std::optional<uint8_t>(std::countr_zero(bits)) : std::nullopt;
}

bool scales_suit_runs(const Packed& packed, const FormatInfo& format) {
  if (!format.has_two_scales_per_run()) return packed.block_cols % kRun == 0;
  const auto bytes = reinterpret_cast<uintptr_t>(packed.scales.data) |
                     static_cast<uintptr_t>(packed.scales.stride);
  return packed.block_cols == kRun / 2 && bytes % 2 == 0;
}

void find_regularity(Packed& packed, const FormatInfo& format) {
  const auto row_shift = shift_for(packed.block_rows, packed.rows);
  const auto col_shift = shift_for(packed.block_cols, packed.cols);
  const auto bytes = reinterpret_cast<uintptr_t>(packed.codes.data) |
                     static_cast<uintptr_t>(packed.codes.stride | packed.expert_stride);
  packed.row_shift = row_shift.value_or(0);
  packed.col_shift = col_shift.value_or(0);
  packed.is_regular = row_shift && col_shift && scales_suit_runs(packed, format) &&
                      packed.cols % kRun == 0 && packed.rows > 0 && bytes % 16 == 0 &&
                      packed.codes.stride <= kMaxIndex && packed.scales.dtype != DType::kFloat64 &&
                      packed.scales.stride <= kMaxIndex / 4 / (packed.blocks_down + 1);
}

}  // namespace

const FormatInfo& checked_format(const Check& check, WeightFormat format) {
  return Formats::kInfos[check.range("the format", static_cast<int>(format), 0,
                                     Formats::kCount - 1)];
}

Packed checked_packed(const Check& check, Check::Name name, const QuantizedWeight& weight,
                      int64_t num_experts) {
  // A decoding step makes this check, so the names are put together only when it fails.
  const auto fail = [&](const auto&... parts) { check.fail(name, "'s ", parts...); };
  const FormatInfo& format = checked_format(check, weight.format);
  const bool are_bytes = weight.scales.dtype == DType::kByte;
  if (are_bytes ? format.byte_scale_dtype.empty() : !format.takes_float_scales)
    fail("scales must be ", are_bytes ? "floats" : format.byte_scale_dtype, " in ", format.name);
  if (weight.zeros && !format.has_zeros) fail("format, ", format.name, ", has no zeros");
  check.range("the number of experts", num_experts);
  check.dtype("codes", weight.codes, DType::kByte);
  const int64_t expert_stride =
      stride_or_dense(weight.expert_stride, weight.codes.rows, weight.codes.stride);
  check.range("the codes' expert stride", expert_stride, 0, INT64_MAX);
  Packed packed{
      .is_present = true,
      .format = weight.format,
      .codes_per_byte = static_cast<uint8_t>(format.codes_per_byte),
      .rows = check.range("the number of outputs", weight.codes.rows, 0, kMaxIndex - 1024),
      .cols = check.range("a row of codes", weight.codes.cols, 0, kMaxIndex / 4) *
              format.codes_per_byte,
      .codes = weight.codes,
      .expert_stride = expert_stride,
      .scales = weight.scales};
  const auto clipped = [&](int64_t block, int32_t size) {
    if (block < 1) fail("block must be at least 1 each way, but has ", block);
    return static_cast<int32_t>(lesser<int64_t>(block, greater(size, 1)));
  };
  packed.block_rows = clipped(weight.block.outputs, packed.rows);
  packed.block_cols = clipped(weight.block.inputs, packed.cols);
  if (packed.cols > 0 && packed.block_cols % format.codes_per_byte != 0)
    fail("block of ", weight.block.inputs, " inputs would split a byte");
  packed.blocks_down = static_cast<int32_t>(ceil_div(packed.rows, packed.block_rows));
  if (!are_bytes) check.floats("scales", weight.scales);
  check.input("scales", weight.scales);
  check.shape("scales", weight.scales, num_experts * packed.blocks_down,
              ceil_div(packed.cols, packed.block_cols), "one for each block of each expert");
  packed.scale_stride = packed.zero_stride = packed.blocks_down * weight.scales.stride;
  if (weight.zeros) {
    check.dtype("zeros", *weight.zeros, DType::kByte);
    check.shape("zeros", *weight.zeros, weight.scales.rows, weight.scales.cols, "like the scales");
    if (weight.scales.rows > 1 && weight.zeros->stride != weight.scales.stride)
      fail("zeros must have the stride of its scales");
    packed.zeros = static_cast<const uint8_t*>(weight.zeros->data);
  }
  if (const auto& row_scales = weight.row_scales) {
    if (!format.has_row_scales) fail("format, ", format.name, ", has no row scales");
    check.dtype("row_scales", *row_scales, DType::kFloat32);
    check.floats("row_scales", *row_scales, num_experts, packed.rows, "one for each row");
    packed.row_scales = static_cast<const float*>(row_scales->data);
    packed.row_scale_stride = row_scales->stride;
  }
  find_regularity(packed, format);
  return packed;
}

}  // namespace detail

void quantize(const Device& device, ConstMatrix weight, int64_t num_experts, WeightFormat format,
              WeightBlock block, const QuantizeOutputs& out) {
  constexpr detail::Check kCheck("quantize");
  kCheck.floats("weight", weight);
  if (weight.rows % kCheck.range("the number of experts", num_experts, 1) != 0)
    kCheck.fail("weight's ", weight.rows, " rows do not divide among ", num_experts, " experts");
  kCheck.output("out.codes", out.codes);
  kCheck.output("out.scales", out.scales);
  if (out.zeros) kCheck.output("out.zeros", *out.zeros);
  const detail::FormatInfo& info = checked_format(kCheck, format);
  if (weight.cols % info.codes_per_byte != 0)
    kCheck.fail(info.name, " needs an even number of inputs, but weight has ", weight.cols);
  kCheck.shape("out.codes", out.codes, weight.rows, weight.cols / info.codes_per_byte,
               "the bytes of each row");
  kCheck.dtype("out.scales", out.scales, info.fitted_scales);
  if (info.has_zeros && !out.zeros) kCheck.fail(info.name, " needs out.zeros");
  if (info.has_row_scales && !out.row_scales) kCheck.fail(info.name, " needs out.row_scales");
  if (out.row_scales) kCheck.output("out.row_scales", *out.row_scales);
  kCheck.apart("out.codes", out.codes, "weight", weight);
  ConstMatrix first = out.codes;
  first.rows /= num_experts;
  const detail::QuantizeJob job{
      weight,
      checked_packed(kCheck, "out",
                     {format, first, kDense, out.scales, out.zeros, block, out.row_scales},
                     num_experts),
      out.scales.rows * out.scales.cols};
  if (job.num_blocks == 0) return;
  std::visit([&](const auto& on) { detail::backend::quantize(on, job); }, device);
}

void dequantize(const Device& device, const QuantizedWeight& weight, int64_t num_experts,
                Matrix out) {
  constexpr detail::Check kCheck("dequantize");
  const detail::Packed packed = checked_packed(kCheck, "weight", weight, num_experts);
  kCheck.floats("out", out);
  kCheck.output("out", out);
  kCheck.shape("out", out, num_experts * packed.rows, packed.cols, "every expert's values");
  kCheck.apart("out", out, "the codes", packed.codes);
  if (out.rows * out.cols == 0) return;
  std::visit([&](const auto& on) { detail::backend::dequantize(on, {packed, out}); }, device);
}

}  // namespace tokenyard
