#include "core/gemm/choice.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/check.h"
#include "core/gemm/stream_job.h"
#include "cpu/runtime/isa.h"

namespace tokenyard::detail {
namespace {

/// Slots per expert, on average, up to which streaming wins. See docs/performance.md.
constexpr int64_t kStreamedOnGpu = 2;
constexpr int64_t kStreamedPackedOnGpu = 20;
constexpr int64_t kStreamedInWideTeams = 96;
constexpr int64_t kStreamedOnCpu = 12;
constexpr int64_t kStreamedBesideAmx = 5;
constexpr int64_t kStreamedTransposedOnCpu = 8;
/// One block, or one thread, groups the slots.
constexpr int64_t kMostStreamedSlots = 8192;
/// Slots per expert from which many have several groups.
constexpr int64_t kSlotsForTeams = 7;
/// Rows per expert from which decoding for each tile costs more than writing and reading the
/// values.
constexpr int64_t kRowsForUnpacking = 768;

/// What F.grouped_mm does in one launch.
bool suits_torch(const LayerShape& shape) {
  const auto is_whole = [](int64_t size) { return size > 0 && size % 8 == 0; };
  return shape.dtype == DType::kBFloat16 && shape.num_experts < 1024 && is_whole(shape.hidden) &&
         is_whole(shape.width);
}

/// Kernels also keep the bytes of such a matrix's stride in 32 bits.
bool is_aligned(const ConstMatrix& matrix, int64_t expert_stride = 0) {
  if (matrix.stride > INT32_MAX / size_of(matrix.dtype)) return false;
  const auto lengths = static_cast<uintptr_t>(matrix.cols | matrix.stride | expert_stride);
  return (reinterpret_cast<uintptr_t>(matrix.data) | lengths * size_of(matrix.dtype)) % 16 == 0;
}

/// Whether the copy engine can stride through it. True of the absent matrix.
bool suits_tma(const ConstMatrix& matrix, int64_t expert_stride = 0) {
  constexpr int64_t kMostStride = int64_t{1} << 38;
  return is_aligned(matrix, expert_stride) && matrix.stride >= matrix.cols &&
         expert_stride < kMostStride;
}

bool has_aligned_weight(const Linear& linear) {
  if (!linear.packed.is_present) return is_aligned(linear.weight, linear.expert_stride);
  return linear.packed.is_regular && size_of(linear.weight.dtype) == 2;
}

/// The copy engine cannot give all experts the same weight.
bool weight_suits_tma(const Linear& linear, int32_t num_experts) {
  const Packed& packed = linear.packed;
  const int64_t expert_stride = packed.is_present ? packed.expert_stride : linear.expert_stride;
  return has_aligned_weight(linear) && (expert_stride != 0 || num_experts == 1) &&
         suits_tma(packed.is_present ? packed.codes : linear.weight, expert_stride);
}

}  // namespace

std::string_view name_of(GemmOverride choice) {
  switch (choice) {
    case GemmOverride::kPortable:
      return "portable";
    case GemmOverride::kTorch:
      return "torch";
    case GemmOverride::kAuto:
      break;
  }
  return "auto";
}

GemmOverride gemm_override() {
  static const GemmOverride chosen = [] {
    const char* variable = std::getenv("TOKENYARD_GEMM");
    const std::string_view wanted = variable != nullptr && *variable != 0 ? variable : "auto";
    for (const auto choice : {GemmOverride::kAuto, GemmOverride::kPortable, GemmOverride::kTorch}) {
      if (name_of(choice) == wanted) return choice;
    }
    Check("tokenyard")
        .fail("TOKENYARD_GEMM is '", wanted,
              "', which is unknown. Unset it, or use one of: auto, portable, torch");
  }();
  return chosen;
}

std::optional<DeviceInfo> gpu_of(const Device& device) {
  return std::holds_alternative<Cuda>(device) ? std::optional(device_info()) : std::nullopt;
}

LayerPath choose_path(const LayerShape& shape, const std::optional<DeviceInfo>& gpu,
                      GemmOverride choice, bool cpu_has_amx) {
  const int64_t packed = shape.suits_wide_teams ? kStreamedInWideTeams : kStreamedPackedOnGpu;
  const int64_t on_gpu = shape.is_packed ? packed : kStreamedOnGpu;
  const bool uses_amx = cpu_has_amx && shape.dtype == DType::kBFloat16;
  const int64_t in_rows = uses_amx ? kStreamedBesideAmx : kStreamedOnCpu;
  const int64_t on_cpu =
      shape.is_transposed ? std::min(kStreamedTransposedOnCpu, in_rows) : in_rows;
  const int64_t streamed =
      std::min(kMostStreamedSlots, (gpu ? on_gpu : on_cpu) * shape.num_experts);
  // Data-centre Blackwell's tensor cores are far faster than mma.sync can drive them.
  const bool torch_is_faster = gpu && gpu->capability / 10 == 10;
  const bool wants_torch =
      choice == GemmOverride::kTorch || (choice == GemmOverride::kAuto && torch_is_faster);
  return {.most_streamed_slots = shape.dtype == DType::kFloat64 ? -1 : streamed,
          .uses_torch = wants_torch && !shape.is_packed && suits_torch(shape)};
}

LayerPath layer_path(const Device& device, const LayerShape& shape) {
  const std::optional<DeviceInfo> gpu = gpu_of(device);
  return choose_path(shape, gpu, gemm_override(), !gpu && cpu::isa().name == "amx");
}

bool suits_wide_teams(const TeamShape& shape, const std::optional<DeviceInfo>& gpu,
                      GemmOverride choice) {
  return gpu && gpu->runs_sm90_gemms && choice != GemmOverride::kPortable && !shape.has_lora &&
         can_unpack(shape.up, shape.num_experts) && can_unpack(shape.down, shape.num_experts);
}

int32_t choose_team(const TeamShape& shape, const std::optional<DeviceInfo>& gpu,
                    GemmOverride choice) {
  const auto suits = [](const Linear& of) {
    return of.packed.is_present && has_aligned_weight(of);
  };
  if (!gpu || !suits(shape.up) || !suits(shape.down)) return 1;
  if (suits_wide_teams(shape, gpu, choice)) {
    // Wide teams do not split the depth. If they leave most of the GPU idle, they only beat GEMMs.
    const int64_t tiles =
        ceil_div(std::min(shape.up.outputs(), shape.down.outputs()), kWideTeamOutputs);
    const bool fills_gpu = 2 * tiles * shape.num_experts >= gpu->multiprocessors;
    if (shape.num_slots >= (fills_gpu ? 1 : kStreamedPackedOnGpu) * shape.num_experts)
      return kWideTeamGroups;
  }
  return shape.num_slots > kSlotsForTeams * shape.num_experts ? kTeamGroups : 1;
}

bool can_unpack(const Linear& linear, int32_t num_experts) {
  const int64_t values = int64_t{linear.packed.rows} * linear.packed.cols;
  return linear.packed.is_present && weight_suits_tma(linear, num_experts) && values > 0 &&
         values <= kMaxIndex;
}

int64_t unpacked_values(const Device& device, int64_t num_rows, int32_t num_experts,
                        const Linear& up, const Linear& down) {
  if (std::holds_alternative<Cpu>(device) || num_rows < kRowsForUnpacking * num_experts) return 0;
  int64_t values = 0;
  for (const Linear* linear : {&up, &down})
    values += can_unpack(*linear, num_experts) ? linear->inputs() * linear->outputs() : 0;
  return values * num_experts / 8;
}

bool has_aligned_operands(const GemmJob& job) {
  // A transposed weight's ups start in the middle of its rows.
  const bool splits_rows = job.linear.transposed && job.sums_per_column() == 2 &&
                           job.activation.layout == Activation::Layout::kHalves;
  return is_aligned(job.rows) && is_aligned(job.right) && has_aligned_weight(job.linear) &&
         is_aligned(job.low_rows) && has_aligned_weight(job.low_linear) &&
         (!splits_rows || job.width() * size_of(job.dtype()) % 16 == 0);
}

bool is_narrow(const GemmJob& job) {
  const bool is_plain =
      job.epilogue == Epilogue::kLinear || job.epilogue == Epilogue::kWeightGradient;
  return is_plain && job.width() <= kNarrowColumns && !job.linear.packed.is_present;
}

GemmKernel choose_kernel(const GemmJob& job, const DeviceInfo& gpu, GemmOverride choice) {
  const Linear& linear = job.linear;
  const bool is_for_weights = job.epilogue == Epilogue::kWeightGradient;
  const bool fits = size_of(job.dtype()) == 2 && job.rows.rows > 0 && job.rows.cols > 0 &&
                    job.schedule.num_rows > 0 && job.width() % 8 == 0 &&
                    job.gathers == (job.epilogue != Epilogue::kLinear) && is_aligned(linear.bias) &&
                    (job.gathers ? is_aligned(job.rows) : suits_tma(job.rows)) &&
                    (is_for_weights || weight_suits_tma(linear, job.schedule.num_experts)) &&
                    suits_tma(job.right) && suits_tma(job.low_rows) &&
                    suits_tma(job.low_linear.weight, job.low_linear.expert_stride) &&
                    suits_tma(job.out, job.out_stride) && suits_tma(job.pre) &&
                    suits_tma(job.grad_pre);
  return fits && !is_narrow(job) && gpu.runs_sm90_gemms && choice != GemmOverride::kPortable
             ? GemmKernel::kSm90
             : GemmKernel::kPortable;
}

}  // namespace tokenyard::detail
