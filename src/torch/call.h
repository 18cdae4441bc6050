// What every operator does around the library: see tensors as matrices, and allocate results.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tokenyard/detail/error.h"
#include "tokenyard/tokenyard.h"

namespace tokenyard::binding {

using detail::Shape;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Name = std::string_view;

Shape shape_of(const Tensor& tensor);
/// All but the last dimension.
Shape leading(Shape shape);
int64_t count_of(Shape shape);
/// `shape` with another last dimension.
std::vector<int64_t> with_last(Shape shape, int64_t last);
/// torch's code for a tensor's dtype.
int32_t dtype_of(const Tensor& tensor);
/// kByte for a dtype that the library does not know.
DType library_dtype(int32_t dtype);
DType library_dtype(torch::headeronly::ScalarType dtype);
bool has_integers(const Tensor& tensor);
bool has_floats(const Tensor& tensor);
/// torch's code for the type of a tensor's device, and its index.
std::pair<int32_t, int32_t> device_of(const Tensor& tensor);
std::string device_name(std::pair<int32_t, int32_t> device);
/// Whether their leading dimensions agree. Either may have flattened them.
bool have_same_tokens(const Tensor& a, const Tensor& b);
/// torch's code for the dtype in which values of `dtype` are summed.
int32_t wide_dtype(DType dtype);

/// `[E, out, in]` floats, or the parts of a QuantizedWeight, whose codes `data` then is.
struct WeightTensors {
  Tensor data;
  OptionalTensor scales;
  OptionalTensor zeros;
  /// The format, and the block's outputs and inputs.
  std::vector<int64_t> packing;

  [[nodiscard]] bool is_packed() const { return scales.has_value(); }
  /// That of its values.
  [[nodiscard]] std::vector<int64_t> shape() const;
};

/// A new tensor, and the matrix of its last dimension by all the others.
struct Output {
  Tensor tensor;
  Matrix matrix;

  [[nodiscard]] std::span<int32_t> integers() const {
    return {static_cast<int32_t*>(matrix.data), static_cast<size_t>(matrix.rows * matrix.cols)};
  }
};

/// One operator call. It runs on the device of its first tensor, which it makes current, and owns
/// any copies and scratch. Checks throw std::invalid_argument, which becomes ValueError.
class Call {
 public:
  Call(Name op, Name first_name, const Tensor& first);

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw std::invalid_argument(detail::message(op_, parts...));
  }

  [[nodiscard]] const Device& device() const { return device_; }

  /// The last dimension by all the others. It copies only if the strides leave no choice.
  ConstMatrix matrix(Name name, const Tensor& tensor);
  ConstMatrix floats(Name name, const Tensor& tensor);
  ConstMatrix integers(Name name, const Tensor& tensor);
  /// A tensor of one dimension, as [n, 1].
  ConstMatrix float_column(Name name, const Tensor& tensor);
  ConstMatrix integer_column(Name name, const Tensor& tensor);
  /// `[E, out, in]` floats. It copies only if neither of the last two dimensions is dense.
  ExpertLinear stacked(Name name, const Tensor& tensor);
  /// Three dimensions of floats, where they lie.
  [[nodiscard]] ConstFactor factor(Name name, const Tensor& tensor) const;
  QuantizedWeight packed(Name name, const WeightTensors& weight);
  /// A dense int32 tensor. The library does not write to the arrays of a plan that it is given.
  std::span<int32_t> array(Name name, const Tensor& tensor);

  void expect_dimensions(Name name, const Tensor& tensor, int64_t count) const;
  /// `what` completes "but ...": it ends where the expected shape follows.
  void expect_shape(Name name, const Tensor& tensor, Shape expected, Name what) const;

  [[nodiscard]] Output empty(Shape shape, int32_t dtype) const;
  /// A transposed stack stays transposed, as under `Tensor.to`, so that it takes the same kernel.
  [[nodiscard]] Tensor converted(const Tensor& tensor, torch::headeronly::ScalarType dtype) const;
  Scratch scratch(size_t bytes);

 private:
  [[nodiscard]] bool is_cuda() const { return std::holds_alternative<Cuda>(device_); }
  void check_tensor(Name name, const Tensor& tensor) const;
  ConstMatrix view(Name name, const Tensor& tensor, size_t trailing);
  /// Returns the data of a contiguous copy, which lives as long as the call.
  void* dense_copy(const Tensor& tensor);
  void expect_kind(Name name, const Tensor& tensor, bool floating) const;

  Name op_;
  Name first_name_;
  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Device device_;
  std::vector<Tensor> temporaries_;
};

}  // namespace tokenyard::binding
