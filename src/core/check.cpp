#include "core/check.h"

#include <array>

#include "core/gemm/scalar_math.h"

namespace tokenyard::detail {
namespace {

uintptr_t address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

bool is_empty(const ConstMatrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

/// The bytes from the start of a matrix up to its first gap.
uintptr_t solid_bytes(const ConstMatrix& matrix) {
  const int64_t rows = matrix.stride == matrix.cols ? matrix.rows : 1;
  return static_cast<uintptr_t>(rows * matrix.cols * size_of(matrix.dtype));
}

}  // namespace

std::string_view name_of(DType dtype) {
  return static_cast<int>(dtype) < kNumDTypes ? kDTypes[static_cast<int>(dtype)].name : "";
}

int32_t Check::range(Name name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) fail(name, " is ", value, ", but must be ", low, " to ", high);
  return static_cast<int32_t>(value);
}

int32_t Check::slots(int64_t num_tokens, int64_t k) const {
  range("the number of tokens", num_tokens);
  range("k", k);
  return range("the number of slots (tokens times k)", num_tokens * k);
}

void Check::input(Name name, const ConstMatrix& matrix) const {
  if (name_of(matrix.dtype).empty())
    fail(name, " has the unknown dtype ", static_cast<int64_t>(matrix.dtype));
  if (matrix.rows < 0 || matrix.cols < 0 || matrix.stride < 0)
    fail(name, " has shape ", std::array{matrix.rows, matrix.cols}, " and stride ", matrix.stride,
         ", but none of these may be negative");
  if (is_empty(matrix)) return;
  if (matrix.data == nullptr) fail(name, " has elements, but its data is null");
  if (address(matrix.data) % static_cast<uintptr_t>(size_of(matrix.dtype)) != 0)
    fail(name, " is not aligned for ", name_of(matrix.dtype));
}

void Check::output(Name name, const ConstMatrix& matrix) const {
  input(name, matrix);
  if (matrix.rows > 1 && matrix.stride < matrix.cols)
    fail(name, " has stride ", matrix.stride, ", so its rows of ", matrix.cols, " would overlap");
}

void Check::floats(Name name, const ConstMatrix& matrix) const {
  input(name, matrix);
  const Name type = name_of(matrix.dtype);
  if (!is_float(matrix.dtype))
    fail(name, " has dtype ", type, ", but must be float16, bfloat16, float32 or float64");
}

void Check::integers(Name name, const ConstMatrix& matrix) const {
  input(name, matrix);
  if (matrix.dtype != DType::kInt32 && matrix.dtype != DType::kInt64)
    fail(name, " has dtype ", name_of(matrix.dtype), ", but must be int32 or int64");
}

void Check::dtype(Name name, const ConstMatrix& matrix, DType expected) const {
  input(name, matrix);
  if (matrix.dtype != expected)
    fail(name, " has dtype ", name_of(matrix.dtype), ", but must be ", name_of(expected));
}

void Check::shape(Name name, const ConstMatrix& matrix, int64_t rows, int64_t cols,
                  Name what) const {
  if (matrix.rows != rows || matrix.cols != cols)
    fail(name, " has shape ", std::array{matrix.rows, matrix.cols}, ", but must be ",
         std::array{rows, cols}, ", ", what);
}

Matrix Check::result(Name name, const Matrix& out, DType type, int64_t rows, int64_t cols,
                     Name what) const {
  output(name, out);
  dtype(name, out, type);
  shape(name, out, rows, cols, what);
  return out;
}

// Views with gaps may interleave without touching, so only certain overlap is refused.
void Check::apart(Name name, const ConstMatrix& a, Name other, const ConstMatrix& b) const {
  if (is_empty(a) || is_empty(b)) return;
  if (address(a.data) < address(b.data) + solid_bytes(b) &&
      address(b.data) < address(a.data) + solid_bytes(a)) {
    fail(name, " overlaps ", other);
  }
}

void Check::array(Name name, std::span<const int32_t> values, int64_t size) const {
  if (std::ssize(values) != size)
    fail(name, " has ", std::ssize(values), " elements, but must have ", size);
  input(name, {values.data(), DType::kInt32, 1, size});
}

int64_t Check::width(const Activation& activation, int64_t up_width) const {
  bool is_known = false;
  Formulas<ScalarMath<float>>(activation).visit_kind([&](auto) { is_known = true; });
  if (!is_known || activation.layout > Activation::Layout::kUngated)
    fail("the activation has an unknown kind or layout");
  if (!(activation.limit >= 0)) fail("the activation's limit must be at least 0");
  if (activation.layout == Activation::Layout::kUngated) return up_width;
  if (up_width % 2 != 0) fail("a gated activation needs an even width, but got ", up_width);
  return up_width / 2;
}

RowMap Check::row_map(const Plan& plan) const {
  array("plan.rows", plan.rows, slots(plan.num_tokens, plan.k));
  const int32_t num_rows = range("the number of rows", std::ssize(plan.sources));
  array("plan.sources", plan.sources, num_rows);
  return {plan.rows.data(), plan.sources.data(), static_cast<int32_t>(plan.num_tokens),
          static_cast<int32_t>(plan.k), num_rows};
}

void Check::buffer(Name name, std::span<const std::byte> memory, size_t needed) const {
  if (memory.size() < needed)
    fail(name, " has ", std::ssize(memory), " bytes, but needs ", static_cast<int64_t>(needed));
  input(name, {memory.data(), DType::kByte, 1, static_cast<int64_t>(needed)});
  if (needed > 0 && address(memory.data()) % 16 != 0) fail(name, " is not 16-byte aligned");
}

Arena Check::scratch(Scratch memory, size_t needed) const {
  buffer("scratch", memory, needed);
  return Arena(memory);
}

}  // namespace tokenyard::detail
