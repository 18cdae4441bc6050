// This file says what each GEMM kernel supports, and picks the quickest one that fits.
#include <algorithm>

#include "core/choice/choice.h"

namespace tokenyard::detail {
namespace {

/// From this many rows an expert, the portable GEMM is quicker on weights dequantised once.
constexpr int64_t kRowsForDequantizingFirst = 640;
/// Scratch holds an eighth of the weights' values. A weight that has no other way gets at least
/// this many, so that small experts do not take a launch each.
constexpr int64_t kFewestStagedValues = 4 << 20;

/// The absent matrix suits TMA too.
bool suits_tma(const ConstMatrix& matrix, int64_t expert_stride = 0) {
  constexpr int64_t kMostStride = int64_t{1} << 38;
  return is_aligned(matrix, expert_stride) && matrix.stride >= matrix.cols &&
         expert_stride < kMostStride;
}

std::string_view sm90_obstacle(const Machine& machine, DType dtype) {
  if (!machine.gpu || !machine.gpu->runs_sm90_gemms) return "it needs Hopper, and a build for it";
  if (machine.gemm == GemmOverride::kPortable) return "TOKENYARD_GEMM is portable";
  return size_of(dtype) == 2 ? "" : "it needs float16 or bfloat16";
}

std::string_view sm90_obstacle(const Linear& linear, int32_t num_experts) {
  const Packed& packed = linear.packed;
  const int64_t stride = packed.is_present ? packed.expert_stride : linear.expert_stride;
  if (stride == 0 && num_experts > 1) return "TMA cannot give all experts the same weight";
  if (packed.is_present && packed.rows % 8 != 0) return "its outputs are no multiple of 8";
  return suits_tma(packed.is_present ? packed.codes : linear.weight, stride)
             ? ""
             : "the weight's rows are not aligned to 16 bytes";
}

bool sm90_takes_operands(const GemmJob& job, int64_t width) {
  return job.rows.rows > 0 && job.rows.cols > 0 && job.schedule.num_rows > 0 && width % 8 == 0 &&
         job.gathers == (job.epilogue != Epilogue::kLinear) && is_aligned(job.linear.bias) &&
         (job.gathers ? is_aligned(job.rows) : suits_tma(job.rows)) && suits_tma(job.right) &&
         suits_tma(job.low_rows) &&
         suits_tma(job.low_linear.weight, job.low_linear.expert_stride) &&
         suits_tma(job.out, job.out_stride) && suits_tma(job.pre) && suits_tma(job.grad_pre);
}

/// Forward, its rows are reordered first, from any address. It reads biases one at a time.
bool sm90_packed_takes_operands(const GemmJob& job) {
  return (!job.linear.transposed || (job.rows.rows > 0 && suits_tma(job.rows))) &&
         job.width() % 8 == 0 && is_aligned(job.out) && is_aligned(job.pre) &&
         is_aligned(job.grad_pre);
}

bool portable_takes_vectors(const GemmJob& job, int64_t width) {
  const auto has_vectors = [](const Linear& linear) {
    return linear.packed.is_present || is_aligned(linear.weight, linear.expert_stride);
  };
  // A transposed weight's ups start in the middle of its rows.
  const bool splits_rows =
      job.linear.transposed && job.outputs_of(0, 0).layout == Activation::Layout::kHalves;
  return job.dtype() != DType::kFloat64 && is_aligned(job.rows) && is_aligned(job.right) &&
         is_aligned(job.low_rows) && has_vectors(job.linear) && has_vectors(job.low_linear) &&
         (!splits_rows || width * size_of(job.dtype()) % 16 == 0);
}

/// This says whether so many rows give every multiprocessor a tile of the portable GEMM.
bool fills_gpu(const Linear& linear, int64_t rows, const Machine& machine) {
  return ceil_div(rows, kTileRows) * ceil_div(linear.outputs(), kPortableColumns) >=
         machine.gpu.value_or(DeviceInfo{}).multiprocessors;
}

/// This is the quickest kernel that a weight allows. An absent weight allows any.
Product for_weight(const Linear& linear, int32_t num_experts, DType dtype, const Machine& machine) {
  if (!machine.gpu) return {Kernel::kCpuGemm};
  std::string_view obstacle = sm90_obstacle(machine, dtype);
  if (obstacle.empty() && linear.outputs() > 0) obstacle = sm90_obstacle(linear, num_experts);
  if (!obstacle.empty()) return {Kernel::kPortableGemm, obstacle};
  return {linear.packed.is_present ? Kernel::kSm90PackedGemm : Kernel::kSm90Gemm};
}

}  // namespace

std::string_view fp8_obstacle(const Layer& layer, const Machine& machine) {
  if (const auto obstacle = sm90_obstacle(machine, layer.dtype()); !obstacle.empty())
    return obstacle;
  for (const Linear* linear : {&layer.up, &layer.down}) {
    const Packed& packed = linear->packed;
    if (!packed.is_present || packed.format != WeightFormat::kFp8) return "a weight is not FP8";
    if (!packed.is_regular) return "a weight's rows or blocks of codes are not regular";
    if (!has_block_scales(packed) && packed.scales.cols > 1)
      return "a weight's scales are neither for whole rows nor for blocks of 128 x 128 or more";
    if (!is_aligned(linear->bias)) return "a bias is not aligned to 16 bytes";
    if (const auto obstacle = sm90_obstacle(*linear, layer.num_experts); !obstacle.empty())
      return obstacle;
  }
  // The kernel has one scale for each 64 gates or ups, counted from the first of either.
  const bool splits_blocks = layer.activation.layout == Activation::Layout::kHalves &&
                             has_block_scales(layer.up.packed) && layer.up.packed.blocks_down > 1;
  return splits_blocks && layer.width() % 64 != 0 ? "a block of scales spans gates and ups" : "";
}

bool is_aligned(const ConstMatrix& matrix, int64_t expert_stride) {
  if (matrix.stride > INT32_MAX / size_of(matrix.dtype)) return false;
  const auto lengths = static_cast<uintptr_t>(matrix.cols | matrix.stride | expert_stride);
  return (reinterpret_cast<uintptr_t>(matrix.data) | lengths * size_of(matrix.dtype)) % 16 == 0;
}

bool has_fast_codes(const Linear& linear) {
  return linear.packed.is_regular && size_of(linear.weight.dtype) == 2;
}

int64_t padded_cols(int64_t cols, DType dtype, const Machine& machine) {
  return machine.gpu && dtype != DType::kFloat64 ? round_up(cols, 16 / size_of(dtype)) : cols;
}

int64_t staged_values(const Linear& linear, const Machine& machine) {
  return linear.weight.rows * padded_cols(linear.weight.cols, linear.weight.dtype, machine);
}

Product choose_gemm(const Linear& linear, int32_t num_experts, int64_t num_rows, int64_t all_values,
                    const Machine& machine) {
  const DType dtype = linear.weight.dtype;
  const Product direct = for_weight(linear, num_experts, dtype, machine);
  const int64_t values = staged_values(linear, machine);
  if (values == 0) return direct;
  const bool must = !linear.packed.is_present ? values > linear.weight.rows * linear.weight.cols
                    : machine.gpu             ? !has_fast_codes(linear)
                                              : !linear.packed.is_regular;
  const int64_t room =
      std::max({all_values / 8, must ? values : 0, must ? kFewestStagedValues : 0});
  const int64_t at_a_time = std::min<int64_t>(room / values, num_experts);
  const bool pays = linear.packed.is_present && direct.kernel == Kernel::kPortableGemm &&
                    sm90_obstacle(linear, num_experts).empty() &&
                    num_rows >= kRowsForDequantizingFirst * num_experts &&
                    fills_gpu(linear, num_rows / num_experts * at_a_time, machine);
  if (!must && !pays) return direct;
  const int64_t rows = linear.weight.rows;
  Product dense =
      for_weight({{nullptr, dtype, rows, values / rows}, values}, num_experts, dtype, machine);
  dense.staged_experts = static_cast<int32_t>(at_a_time);
  return dense;
}

Product choose_gemm(const GemmJob& given, const Machine& machine, Padding padding) {
  GemmJob job = given;
  if (padding.rows) job.rows.cols = job.rows.stride;
  if (padding.right) job.right.cols = job.right.stride;
  if (padding.weight) job.linear.weight.cols = job.linear.weight.stride;
  const Product best = for_weight(job.linear, job.schedule.num_experts, job.dtype(), machine);
  const bool is_packed_gemm = best.kernel == Kernel::kSm90PackedGemm;
  if (!machine.gpu || (is_packed_gemm && sm90_packed_takes_operands(job))) return best;
  if (!portable_takes_vectors(job, given.width())) {
    return {Kernel::kUnalignedGemm, job.dtype() == DType::kFloat64
                                        ? "it needs a narrower dtype than float64"
                                        : "an operand's rows are not aligned to 16 bytes"};
  }
  const bool is_plain =
      job.epilogue == Epilogue::kLinear || job.epilogue == Epilogue::kWeightGradient;
  if (is_plain && job.width() <= kNarrowColumns && size_of(job.dtype()) == 2 &&
      !job.linear.packed.is_present)
    return {Kernel::kNarrowGemm};
  if (best.kernel == Kernel::kPortableGemm ||
      (!is_packed_gemm && sm90_takes_operands(job, given.width())))
    return best;
  return {Kernel::kPortableGemm, "an operand is empty, or TMA cannot stride through it"};
}

}  // namespace tokenyard::detail
