#include "call.h"

#include <dlfcn.h>
#include <torch/csrc/stable/ops.h>

#include <mutex>
#include <utility>

#include "tokenyard/detail/cuda_status.h"

namespace tokenyard::binding {
namespace {

Matrix make_matrix(void* data, int32_t dtype, int64_t rows, int64_t cols, int64_t stride) {
  const DType type = library_dtype(dtype);
  const auto unit =
      static_cast<int64_t>(type == DType::kByte ? aoti_torch_dtype_element_size(dtype) : 1);
  return {data, type, rows, cols * unit, stride * unit};
}

/// This is the one stride that walks all of these dimensions, if there is one.
std::optional<int64_t> merged_stride(Shape sizes, Shape strides, int64_t if_single) {
  std::optional<int64_t> stride;
  int64_t covered = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    if (sizes[i] == 1) continue;
    if (!stride) stride = strides[i];
    if (strides[i] != *stride * covered) return std::nullopt;
    covered *= sizes[i];
  }
  return stride.value_or(if_single);
}

/// This is looked up at run time, so that one build loads beside a torch with or without CUDA.
void* current_stream(int32_t device_index) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = [] {
    void* library = dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY);
    void* symbol =
        library != nullptr ? dlsym(library, "aoti_torch_get_current_cuda_stream") : nullptr;
    if (symbol == nullptr) throw std::runtime_error("tokenyard: this torch has no CUDA library");
    return reinterpret_cast<Getter>(symbol);
  }();
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device_index, &stream));
  return stream;
}

/// This silences torch's log while it lives. Older releases log each error of their C interface
/// with a C++ trace, and a search for the largest batch runs out of memory many times on purpose.
class QuietLog {
 public:
  QuietLog() {
    const std::scoped_lock lock(mutex);
    if (holders++ == 0 && level() != nullptr) usual_level = std::exchange(*level(), kFatal);
  }
  ~QuietLog() {
    const std::scoped_lock lock(mutex);
    if (--holders == 0 && level() != nullptr) *level() = usual_level;
  }
  QuietLog(const QuietLog&) = delete;
  QuietLog& operator=(const QuietLog&) = delete;

 private:
  static constexpr int kFatal = 3;

  /// The flag is not part of the stable ABI, so it is looked up, and may be missing.
  static int* level() {
    static auto* const flag = static_cast<int*>(dlsym(RTLD_DEFAULT, "FLAGS_caffe2_log_level"));
    return flag;
  }

  static inline std::mutex mutex;
  static inline int holders = 0;
  static inline int usual_level = 0;
};

void on_torch_threads(int64_t count, int64_t grain, const RangeBody& body) {
  torch::stable::parallel_for(0, count, grain, body);
}

}  // namespace

Call::Call(Name op, Name first_name, const Tensor& first, bool is_dry)
    : Check(op), op_(op), first_name_(first_name), is_dry_(is_dry) {
  if (!first.defined()) fail(first_name, " is None, but must be a tensor");
  std::tie(device_type_, device_index_) = device_of(first);
  if (device_type_ == aoti_torch_device_type_cuda()) {
    if (torch::stable::accelerator::getCurrentDeviceIndex() != device_index_)
      guard_.emplace(device_index_);
    device_ = Cuda{current_stream(device_index_)};
  } else if (device_type_ == aoti_torch_device_type_cpu()) {
    device_ = Cpu{on_torch_threads};
  } else {
    fail(first_name, " is on ", device_name(device_of(first)));
  }
}

void Call::check_tensor(Name name, const Tensor& tensor) const {
  if (!tensor.defined()) fail(name, " is None, but must be a tensor");
  const auto device = device_of(tensor);
  if (device.first != device_type_ || (is_cuda() && device.second != device_index_))
    fail(name, " is on ", device_name(device), ", but ", first_name_, " is on ",
         device_name({device_type_, device_index_}));
  int32_t layout = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
  if (layout != aoti_torch_layout_strided()) fail(name, " is sparse, but must be dense");
}

ConstMatrix Call::view(Name name, const Tensor& tensor, size_t trailing) {
  check_tensor(name, tensor);
  const Shape sizes = shape_of(tensor);
  if (sizes.empty()) fail(name, " is a scalar, but must have at least one dimension");
  const Shape strides(tensor.strides().data(), sizes.size());
  const size_t split = sizes.size() - trailing;
  const int64_t rows = count_of(sizes.first(split));
  const int64_t cols = count_of(sizes.subspan(split));
  const int32_t dtype = dtype_of(tensor);
  if (rows == 0 || cols == 0) return make_matrix(nullptr, dtype, rows, cols, cols);

  void* data = const_cast<void*>(tensor.const_data_ptr());
  const std::optional<int64_t> stride = merged_stride(sizes.first(split), strides, cols);
  const bool is_aligned =
      reinterpret_cast<uintptr_t>(data) % aoti_torch_dtype_element_size(dtype) == 0;
  if (stride && is_aligned && (cols == 1 || strides.back() == 1)) {
    return make_matrix(data, dtype, rows, cols, *stride);
  }
  return make_matrix(dense_copy(tensor), dtype, rows, cols, cols);
}

void* Call::dense_copy(const Tensor& tensor) {
  Output copy = empty(shape_of(tensor), dtype_of(tensor));
  temporaries_.push_back(is_dry_ ? copy.tensor : torch::stable::copy_(copy.tensor, tensor));
  return copy.matrix.data;
}

const Tensor& Call::of_kind(Name name, const Tensor& tensor, bool floating) const {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): callers use it in one expression.
  if (!tensor.defined() || (floating ? has_floats(tensor) : has_integers(tensor))) return tensor;
  fail(name, " has dtype ", torch::headeronly::toString(tensor.scalar_type()), ", but must be ",
       floating ? "float16, bfloat16, float32 or float64" : "int32 or int64");
}

ConstMatrix Call::scalar(Name name, const Tensor& tensor) const {
  check_tensor(name, of_kind(name, tensor, true));
  expect_dimensions(name, tensor, 0);
  return make_matrix(const_cast<void*>(tensor.const_data_ptr()), dtype_of(tensor), 1, 1, 1);
}

ConstMatrix Call::column(Name name, const Tensor& tensor, bool floating) {
  expect_dimensions(name, of_kind(name, tensor, floating), 1);
  return view(name, tensor, 0);
}

ExpertLinear Call::stacked(Name name, const Tensor& tensor) {
  expect_dimensions(name, of_kind(name, tensor, true), 3);
  check_tensor(name, tensor);
  const Shape sizes = shape_of(tensor);
  const auto strides = tensor.strides();
  const DType type = library_dtype(dtype_of(tensor));
  if (strides[2] == 1)
    return {{tensor.const_data_ptr(), type, sizes[1], sizes[2], strides[1]}, strides[0]};
  if (strides[1] == 1)
    return {{tensor.const_data_ptr(), type, sizes[2], sizes[1], strides[2]}, strides[0], true};
  return {{dense_copy(tensor), type, sizes[1], sizes[2]}};
}

ConstFactor Call::factor(Name name, const Tensor& tensor) const {
  expect_dimensions(name, of_kind(name, tensor, true), 3);
  check_tensor(name, tensor);
  const auto strides = tensor.strides();
  return {tensor.const_data_ptr(),
          library_dtype(dtype_of(tensor)),
          tensor.size(1),
          tensor.size(2),
          strides[0],
          strides[1],
          strides[2]};
}

std::span<int32_t> Call::array(Name name, const Tensor& tensor) {
  ConstMatrix values = view(name, tensor, 1);
  if (values.dtype != DType::kInt32)
    fail(name, " has dtype ", torch::headeronly::toString(tensor.scalar_type()),
         ", but must be int32");
  if (values.rows > 1 && values.stride != values.cols) values.data = dense_copy(tensor);
  return {static_cast<int32_t*>(const_cast<void*>(values.data)),
          static_cast<size_t>(values.rows * values.cols)};
}

void Call::expect_dimensions(Name name, const Tensor& tensor, int64_t count) const {
  if (!tensor.defined()) fail(name, " is None, but must be a tensor");
  if (tensor.dim() != count)
    fail(name, " has shape ", shape_of(tensor), ", but must have ", count,
         count == 1 ? " dimension" : " dimensions");
}

void Call::expect_shape(Name name, const Tensor& tensor, Shape expected, Name what) const {
  if (!std::ranges::equal(shape_of(tensor), expected))
    fail(name, " has shape ", shape_of(tensor), ", but ", what, " ", expected);
}

Output Call::allocate(Shape shape, int32_t dtype, bool has_memory) const {
  std::vector<int64_t> strides(shape.size(), has_memory ? 1 : 0);
  for (size_t i = shape.size(); i-- > 1;) {
    if (__builtin_mul_overflow(strides[i], std::max<int64_t>(shape[i], 1), &strides[i - 1]))
      fail("a result of shape ", shape, " is too large");
  }
  AtenTensorHandle handle = nullptr;
  if (const QuietLog quiet;
      aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(), dtype, device_type_,
                               device_index_, &handle) != AOTI_TORCH_SUCCESS) {
    if (is_cuda()) detail::check_cuda_is_usable();  // torch does not say why it failed.
    throw std::runtime_error("OutOfMemoryError: " +
                             detail::message(op_,
                                             is_cuda() ? "CUDA out of memory." : "out of memory.",
                                             " Could not allocate a tensor of shape ", shape, "."));
  }
  const Tensor tensor(handle);
  const int64_t cols = shape.empty() ? 1 : shape.back();
  return {tensor,
          make_matrix(tensor.mutable_data_ptr(), dtype, count_of(leading(shape)), cols, cols)};
}

Tensor Call::converted(const Tensor& tensor, ScalarType dtype) const {
  if (tensor.scalar_type() == dtype) return tensor;
  if (tensor.dim() == 3 && tensor.stride(1) == 1 && tensor.stride(2) != 1)
    return torch::stable::transpose(converted(torch::stable::transpose(tensor, 1, 2), dtype), 1, 2);
  Tensor copy = allocate(shape_of(tensor), dtype_of(dtype), true).tensor;
  return is_dry_ ? copy : torch::stable::copy_(copy, tensor);
}

Scratch Call::scratch(size_t bytes) {
  if (bytes == 0) return {};
  const Output memory = empty(std::array{static_cast<int64_t>(bytes)}, aoti_torch_dtype_uint8());
  temporaries_.push_back(memory.tensor);
  return {static_cast<std::byte*>(memory.matrix.data), bytes};
}

}  // namespace tokenyard::binding
