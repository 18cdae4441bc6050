// These operators describe the formats, and quantise and dequantise into Python's tensors.
#include "arguments.h"
#include "core/formats/packed.h"

namespace tokenyard::binding {
namespace {

/// `Call::matrix` copies no tensor that is contiguous.
Matrix writable(Call& call, Name name, const Tensor& tensor) {
  if (!tensor.is_contiguous()) call.fail(name, " must be contiguous");
  const ConstMatrix view = call.matrix(name, tensor);
  return {const_cast<void*>(view.data), view.dtype, view.rows, view.cols, view.stride};
}

std::tuple<> quantize_op(WeightArguments& out, const Tensor& values) {
  Call call("quantize", "weight", values);
  const QuantizedWeight like = out.view(call, "the result");
  quantize(call.device(), call.floats("weight", values), out.weight.size(0), like.format,
           like.block,
           {writable(call, "codes", out.weight),
            writable(call, "scales", out.scales.value_or(out.weight)),
            out.zeros ? std::optional(writable(call, "zeros", *out.zeros)) : std::nullopt,
            out.row_scales ? std::optional(writable(call, "row_scales", *out.row_scales))
                           : std::nullopt});
  return {};
}

std::tuple<> dequantize_op(WeightArguments& given, const Tensor& out) {
  Call call("dequantize", "codes", given.weight);
  dequantize(call.device(), given.view(call, "weight"), given.weight.size(0),
             writable(call, "out", out));
  return {};
}

/// This gives a line of words for each format, in the order of FormatInfo's fields.
std::string formats_op() {
  std::string text;
  for (const detail::FormatInfo& info : detail::Formats::kInfos) {
    const auto add = [&](const auto&... words) {
      ((detail::append(text, words), text += ','), ...);
    };
    add(info.name, info.code_dtype, info.codes_per_byte, info.has_zeros, info.takes_float_scales,
        info.byte_scale_dtype, detail::name_of(info.fitted_scales), info.block.outputs,
        info.block.inputs, info.has_fixed_block, info.has_row_scales);
    text.back() = '\n';
  }
  return text;
}

}  // namespace

std::vector<int64_t> WeightArguments::shape() const {
  const Shape stored = shape_of(weight);
  std::vector<int64_t> sizes(stored.begin(), stored.end());
  if (is_packed() && !sizes.empty() && !packing.empty())
    sizes.back() *= detail::Formats::kInfos.at(packing[0]).codes_per_byte;
  return sizes;
}

QuantizedWeight WeightArguments::view(Call& call, Name name) const {
  call.expect_dimensions(name, weight, 3);
  call.check_tensor(name, weight);
  if (!scales || packing.size() != 3) call.fail(name, " lacks its scales or its format");
  for (const Tensor* part : {&weight, &*scales}) {
    const bool is_byte = aoti_torch_dtype_element_size(dtype_of(*part)) == 1;
    if (!is_byte && (part == &weight || !has_floats(*part)))
      call.fail(name, " has a part of dtype ", torch::headeronly::toString(part->scalar_type()));
  }
  const Shape sizes = shape_of(weight);
  const auto strides = weight.strides();
  if (sizes[2] > 1 && strides[2] != 1) call.fail(name, "'s rows of codes must be dense");
  return {.format = static_cast<WeightFormat>(packing[0]),
          .codes = {weight.const_data_ptr(), DType::kByte, sizes[1], sizes[2], strides[1]},
          .expert_stride = strides[0],
          .scales = call.matrix("the scales", *scales),
          .zeros = zeros ? std::optional(call.matrix("the zeros", *zeros)) : std::nullopt,
          .block = {packing[1], packing[2]},
          .row_scales = row_scales ? std::optional(call.matrix("the row scales", *row_scales))
                                   : std::nullopt};
}

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library,
         {record_operator<quantize_op, WeightArguments>("quantize", ", Tensor values) -> ()", true),
          record_operator<dequantize_op, WeightArguments>("dequantize", ", Tensor(a!) out) -> ()"),
          {"formats", "() -> str", boxed<formats_op>}});
}

}  // namespace tokenyard::binding
