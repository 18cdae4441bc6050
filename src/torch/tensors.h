// These functions describe a tensor's shape, dtype and device.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <tuple>
#include <vector>

#include "core/check.h"

namespace tokenyard::binding {

using detail::Shape;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Name = std::string_view;

inline Shape shape_of(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

/// This leaves out the last dimension.
inline Shape leading(Shape shape) { return shape.first(shape.empty() ? 0 : shape.size() - 1); }

inline int64_t count_of(Shape shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

inline std::vector<int64_t> with_last(Shape shape, int64_t last) {
  std::vector<int64_t> result(shape.begin(), shape.end());
  result.back() = last;
  return result;
}

/// This says whether their leading dimensions agree. Either tensor may have flattened them.
inline bool have_same_tokens(const Tensor& a, const Tensor& b) {
  const Shape first = leading(shape_of(a));
  const Shape second = leading(shape_of(b));
  const bool one_is_flat = first.size() <= 1 || second.size() <= 1;
  return one_is_flat ? count_of(first) == count_of(second) : std::ranges::equal(first, second);
}

// A dtype of type int32_t is a code of torch's C interface.
inline int32_t dtype_of(ScalarType dtype) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
}

inline int32_t dtype_of(const Tensor& tensor) {
  int32_t dtype = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

/// A dtype that the library does not know is seen as bytes.
inline DType library_dtype(int32_t dtype) {
  static const std::array<int32_t, detail::kNumDTypes> codes{
      aoti_torch_dtype_uint8(),   aoti_torch_dtype_int32(),    aoti_torch_dtype_int64(),
      aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(), aoti_torch_dtype_float32(),
      aoti_torch_dtype_float64()};
  return static_cast<DType>((std::ranges::find(codes, dtype) - codes.begin()) % std::ssize(codes));
}

inline bool has_floats(const Tensor& of) { return detail::is_float(library_dtype(dtype_of(of))); }
inline bool has_integers(const Tensor& tensor) {
  return library_dtype(dtype_of(tensor)) != DType::kByte && !has_floats(tensor);
}

/// This gives torch's code for the type of a tensor's device, and its index.
inline std::pair<int32_t, int32_t> device_of(const Tensor& tensor) {
  std::pair<int32_t, int32_t> device;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &device.first));
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor.get(), &device.second));
  return device;
}

inline std::string device_name(std::pair<int32_t, int32_t> device) {
  if (device.first == aoti_torch_device_type_cuda()) return "cuda:" + std::to_string(device.second);
  if (device.first == aoti_torch_device_type_meta()) return "meta";
  return device.first == aoti_torch_device_type_cpu() ? "cpu"
                                                      : "a device that is neither cpu nor cuda";
}

}  // namespace tokenyard::binding
