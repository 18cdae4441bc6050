#include "support/table.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "core/common.h"

namespace tokenyard::test {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// A 16-bit float format.
struct Format {
  int fraction_bits;
  int bias;

  explicit Format(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7),
        bias(dtype == DType::kFloat16 ? 15 : 127) {}

  [[nodiscard]] int infinity() const { return (2 * bias + 1) << fraction_bits; }

  [[nodiscard]] uint16_t encode(double value) const {
    if (std::isnan(value)) return 0x7fff;
    const int exponent = std::clamp(std::ilogb(value), 1 - bias, bias + 1);
    const double steps = std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent));
    const double code =
        std::min<double>(((exponent + bias - 1) << fraction_bits) + steps, infinity());
    return static_cast<uint16_t>(code + (std::signbit(value) ? 0x8000 : 0));
  }

  [[nodiscard]] double decode(uint16_t bits) const {
    const int code = bits & 0x7fff;
    if (bits == 0) return 0;
    if (code > infinity()) return std::nan("");
    const int field = std::max(code >> fraction_bits, 1);
    const double size =
        std::ldexp(code - ((field - 1) << fraction_bits), field - bias - fraction_bits);
    return std::copysign(code == infinity() ? kInfinity : size, bits >= 0x8000 ? -1.0 : 1.0);
  }
};

template <class T>
T& as(std::byte* address) {
  return *reinterpret_cast<T*>(address);
}

/// Depends on the running test alone, not on which ones ran before it.
std::mt19937_64& generator() {
  static std::mt19937_64 engine;
  static const testing::TestInfo* seeded_for = nullptr;
  const testing::TestInfo* running = testing::UnitTest::GetInstance()->current_test_info();
  if (std::exchange(seeded_for, running) != running) engine.seed(1);
  return engine;
}

}  // namespace

double round_to(DType dtype, double value) {
  if (dtype == DType::kFloat32) return static_cast<float>(value);
  if (value == 0) return value;
  if (dtype != DType::kFloat16 && dtype != DType::kBFloat16) return value;
  return Format(dtype).decode(Format(dtype).encode(value));
}

Table::Table(DType dtype, int64_t rows, int64_t cols, int64_t skew) : memory_(nullptr, release) {
  const int64_t size = detail::size_of(dtype);
  const int64_t bytes = rows * (cols + skew) * size;
  memory_.reset(allocate(bytes));
  std::memset(memory_.get(), 0x7b, bytes);
  view_ = {static_cast<std::byte*>(memory_.get()) + (rows > 0 ? skew * size : 0), dtype, rows, cols,
           cols + skew};
}

Table::Table(DType dtype, int64_t rows, int64_t cols, const Values& values, int64_t skew)
    : Table(dtype, rows, cols, skew) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) set(row, col, values(row, col));
  }
}

Table Table::random(DType dtype, int64_t rows, int64_t cols, int64_t skew) {
  std::mt19937_64& engine = generator();
  std::uniform_real_distribution<double> values(-1, 1);
  return {dtype, rows, cols, [&](int64_t, int64_t) { return values(engine); }, skew};
}

Table Table::random_ids(DType dtype, int64_t rows, int64_t cols, int64_t low, int64_t high,
                        int64_t skew) {
  std::mt19937_64& engine = generator();
  std::uniform_int_distribution<int64_t> values(low, high - 1);
  return {dtype, rows, cols, [&](int64_t, int64_t) { return static_cast<double>(values(engine)); },
          skew};
}

std::byte* Table::address(int64_t row, int64_t col) const {
  return static_cast<std::byte*>(view_.data) +
         (row * view_.stride + col) * detail::size_of(dtype());
}

double Table::at(int64_t row, int64_t col) const {
  std::byte* element = address(row, col);
  switch (dtype()) {
    case DType::kByte:
      return as<uint8_t>(element);
    case DType::kInt32:
      return as<int32_t>(element);
    case DType::kInt64:
      return static_cast<double>(as<int64_t>(element));
    case DType::kFloat32:
      return as<float>(element);
    case DType::kFloat64:
      return as<double>(element);
    default:
      return Format(dtype()).decode(as<uint16_t>(element));
  }
}

void Table::set(int64_t row, int64_t col, double value) {
  std::byte* element = address(row, col);
  switch (dtype()) {
    case DType::kByte:
      as<uint8_t>(element) = static_cast<uint8_t>(value);
      break;
    case DType::kInt32:
      as<int32_t>(element) = static_cast<int32_t>(value);
      break;
    case DType::kInt64:
      as<int64_t>(element) = static_cast<int64_t>(value);
      break;
    case DType::kFloat32:
      as<float>(element) = static_cast<float>(value);
      break;
    case DType::kFloat64:
      as<double>(element) = value;
      break;
    default:
      as<uint16_t>(element) = Format(dtype()).encode(value);
  }
}

std::span<int32_t> Table::integers() const {
  return {static_cast<int32_t*>(view_.data), static_cast<size_t>(rows() * cols())};
}

Scratch Table::bytes() const { return {address(0, 0), address(rows(), 0)}; }

std::vector<int32_t> Table::to_vector() const {
  synchronize();
  return {integers().begin(), integers().end()};
}

testing::AssertionResult Table::holds(const Values& expected, double tolerance) const {
  synchronize();
  for (int64_t row = 0; row < rows(); ++row) {
    for (int64_t col = 0; col < cols(); ++col) {
      const double got = at(row, col);
      const double want = round_to(dtype(), expected(row, col));
      if (got == want || std::abs(got - want) <= tolerance) continue;
      if (std::isnan(got) && std::isnan(want)) continue;
      return testing::AssertionFailure()
             << "[" << row << ", " << col << "] of [" << rows() << ", " << cols() << "], dtype "
             << static_cast<int>(dtype()) << ", is " << got << " and not " << want;
    }
  }
  return testing::AssertionSuccess();
}

OwnedPlan::OwnedPlan(int64_t num_tokens, int64_t k, int64_t num_experts, int64_t num_rows)
    : rows(DType::kInt32, num_tokens, k),
      sources(DType::kInt32, 1, num_rows),
      counts(DType::kInt32, 1, num_experts),
      offsets(DType::kInt32, 1, num_experts + 1),
      demand(DType::kInt32, 1, num_experts) {}

OwnedPlan::OwnedPlan(const Device& device, const Table& ids, int64_t num_experts,
                     const PlanOptions& options)
    : OwnedPlan(ids.rows(), ids.cols(), num_experts,
                plan_num_rows(ids.rows(), ids.cols(), num_experts, options)) {
  const Table scratch =
      scratch_of(plan_scratch_bytes(device, ids.rows(), ids.cols(), num_experts, options));
  plan(device, ids, num_experts, *this, scratch.bytes(), options);
  synchronize();
}

OwnedPlan OwnedPlan::from_mask(const Device& device, const Table& mask,
                               std::optional<int64_t> num_rows, const PlanOptions& options) {
  OwnedPlan out(mask.rows(), mask.cols(), mask.cols(),
                plan_from_mask_num_rows(mask.rows(), mask.cols(), num_rows, options));
  const Table scratch =
      scratch_of(plan_from_mask_scratch_bytes(device, mask.rows(), mask.cols(), options));
  plan_from_mask(device, mask, out, scratch.bytes(), options);
  synchronize();
  return out;
}

OwnedPlan::operator Plan() const {
  return {rows.rows(),       rows.cols(),        rows.integers(),  sources.integers(),
          counts.integers(), offsets.integers(), demand.integers()};
}

}  // namespace tokenyard::test
