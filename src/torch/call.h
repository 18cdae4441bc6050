// Every operator uses a Call to see tensors as matrices, and to allocate results.
#pragma once

#include <torch/csrc/stable/accelerator.h>

#include "tensors.h"
#include "tokenyard/tokenyard.h"

namespace tokenyard::binding {

/// This is a new tensor, and the matrix of its last dimension by all the others.
struct Output {
  Tensor tensor;
  Matrix matrix;

  [[nodiscard]] std::span<int32_t> integers() const {
    return {static_cast<int32_t*>(matrix.data), static_cast<size_t>(matrix.rows * matrix.cols)};
  }
};

/// A Call runs on the device of its first tensor, which it makes current, and owns any copies and
/// scratch. Its checks throw std::invalid_argument, which becomes ValueError.
class Call : detail::Check {
 public:
  /// A dry call copies nothing, and its results and scratch have no memory behind them.
  Call(Name op, Name first_name, const Tensor& first, bool is_dry = false);

  using Check::fail;
  using Check::range;

  [[nodiscard]] bool is_dry() const { return is_dry_; }
  [[nodiscard]] const Device& device() const { return device_; }

  /// This sees the last dimension by all the others. It copies only if the strides force it to.
  ConstMatrix matrix(Name name, const Tensor& tensor) { return view(name, tensor, 1); }
  ConstMatrix floats(Name name, const Tensor& of) { return matrix(name, of_kind(name, of, true)); }
  ConstMatrix integers(Name name, const Tensor& of) {
    return matrix(name, of_kind(name, of, false));
  }
  /// This sees a float without dimensions as [1, 1].
  [[nodiscard]] ConstMatrix scalar(Name name, const Tensor& tensor) const;
  /// This sees a tensor of one dimension, of floats or else of integers, as [n, 1].
  ConstMatrix column(Name name, const Tensor& tensor, bool floating);
  /// This sees `[E, out, in]` floats. It copies only if neither of the last dimensions is dense.
  ExpertLinear stacked(Name name, const Tensor& tensor);
  /// This sees three dimensions of floats, where they lie.
  [[nodiscard]] ConstFactor factor(Name name, const Tensor& tensor) const;
  /// This sees a dense int32 tensor. The library does not write to a plan that it is given.
  std::span<int32_t> array(Name name, const Tensor& tensor);

  void check_tensor(Name name, const Tensor& tensor) const;
  void expect_dimensions(Name name, const Tensor& tensor, int64_t count) const;
  /// `what` completes "but ...": it ends where the expected shape follows.
  void expect_shape(Name name, const Tensor& tensor, Shape expected, Name what) const;

  [[nodiscard]] Output empty(Shape shape, int32_t dtype) const {
    return allocate(shape, dtype, !is_dry_);
  }
  /// A transposed stack stays transposed, as under `Tensor.to`, so that it takes the same kernel.
  [[nodiscard]] Tensor converted(const Tensor& tensor, ScalarType dtype) const;
  Scratch scratch(size_t bytes);

 private:
  [[nodiscard]] bool is_cuda() const { return std::holds_alternative<Cuda>(device_); }
  [[nodiscard]] Output allocate(Shape shape, int32_t dtype, bool has_memory) const;
  ConstMatrix view(Name name, const Tensor& tensor, size_t trailing);
  /// This returns the data of a contiguous copy, which lives as long as the call.
  void* dense_copy(const Tensor& tensor);
  const Tensor& of_kind(Name name, const Tensor& tensor, bool floating) const;

  Name op_;
  Name first_name_;
  bool is_dry_;
  int32_t device_type_ = 0;
  int32_t device_index_ = 0;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  Device device_;
  std::vector<Tensor> temporaries_;
};

}  // namespace tokenyard::binding
