// Packs and unpacks weights, into tensors that Python has made.
#include <vector>

#include "call.h"
#include "operators.h"

namespace tokenyard::binding {
namespace {

/// `Call::matrix` copies no tensor that is contiguous.
Matrix writable(Call& call, Name name, const Tensor& tensor) {
  if (!tensor.is_contiguous()) call.fail(name, " must be contiguous");
  const ConstMatrix view = call.matrix(name, tensor);
  return {const_cast<void*>(view.data), view.dtype, view.rows, view.cols, view.stride};
}

void quantize_op(const Tensor& weight, const Tensor& codes, const Tensor& scales,
                 const OptionalTensor& zeros, const std::vector<int64_t>& packing) {
  Call call("quantize", "weight", weight);
  const QuantizedWeight like = call.packed("the result", {codes, scales, zeros, packing});
  quantize(call.device(), call.floats("weight", weight), codes.size(0), like.format, like.block,
           {writable(call, "codes", codes), writable(call, "scales", scales),
            zeros ? std::optional(writable(call, "zeros", *zeros)) : std::nullopt});
}

void dequantize_op(const Tensor& out, const Tensor& codes, const Tensor& scales,
                   const OptionalTensor& zeros, const std::vector<int64_t>& packing) {
  Call call("dequantize", "codes", codes);
  const QuantizedWeight weight = call.packed("weight", {codes, scales, zeros, packing});
  dequantize(call.device(), weight, codes.size(0), writable(call, "out", out));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library,
         {{"quantize",
           "(Tensor weight, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zeros, int[] "
           "packing) -> ()",
           boxed<quantize_op>},
          {"dequantize",
           "(Tensor(a!) out, Tensor codes, Tensor scales, Tensor? zeros, int[] packing) -> ()",
           boxed<dequantize_op>}});
}

}  // namespace tokenyard::binding
