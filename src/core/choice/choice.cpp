// This file chooses between streaming and GEMMs, and among the stream kernels.
#include "core/choice/choice.h"

#include <algorithm>

#include "core/gemm/stream_job.h"

namespace tokenyard::detail {
namespace {

// Streaming wins up to these many slots an expert, on average. They come from timing both ways.
constexpr int64_t kStreamedOnGpu = 2;
constexpr int64_t kStreamedPackedOnGpu = 32;
constexpr int64_t kStreamedAdaptedOnHopper = 4;
constexpr int64_t kStreamedOnCpu = 12;
constexpr int64_t kStreamedBesideAmx = 5;
constexpr int64_t kStreamedTransposedOnCpu = 8;
/// Each streamed slot reads its LoRA for itself. Hopper's GEMMs win beyond so many slots times
/// ranks.
constexpr int64_t kMostStreamedRanks = 56 << 10;
/// One block, or one thread, groups all the slots.
constexpr int64_t kMostStreamedSlots = 8192;
/// Beyond this many slots an expert, many experts have several groups.
constexpr int64_t kSlotsForTeams = 7;
constexpr int64_t kSlotsForWideTeams = 3;
/// Wide teams take about 10 microseconds more to start, which so many bytes of codes win back.
constexpr int64_t kBytesForWideTeams = 128 << 20;

int64_t fewest_tiles(const Layer& layer) {
  return ceil_div(std::min(layer.up.outputs(), layer.hidden()), kWideTeamOutputs);
}

/// Neither Hopper's packed GEMM nor its wide teams split K, and their tiles are alike.
bool fills_hopper(const Layer& layer, const Machine& machine) {
  const auto is_packed_gemm = [&](const Linear& linear) {
    return choose_gemm(linear, layer.num_experts, 0, 0, machine).kernel == Kernel::kSm90PackedGemm;
  };
  return is_packed_gemm(layer.up) && is_packed_gemm(layer.down) &&
         2 * fewest_tiles(layer) * layer.num_experts >=
             machine.gpu.value_or(DeviceInfo{}).multiprocessors;
}

/// This adds up the ranks of both weights' LoRAs.
int64_t ranks(const Layer& layer) { return layer.up.lora.a.rows + layer.down.lora.a.rows; }

/// With few slots an expert, wide teams still read weights more quickly than the packed stream
/// kernel, if they have enough to read and a tile for nearly every multiprocessor. Where its scales
/// are cheap and its rows are whole pairs of sectors, that kernel keeps up with them.
bool has_much_to_read(const Layer& layer, int64_t num_slots, const DeviceInfo& gpu) {
  const auto keeps_up = [](const Packed& of) {
    return Formats::kInfos[static_cast<int>(of.format)].has_cheap_scales &&
           of.cols / of.codes_per_byte % 64 == 0;
  };
  const auto bytes = [](const Packed& of) { return of.values() / of.codes_per_byte; };
  const Packed& up = layer.up.packed;
  const Packed& down = layer.down.packed;
  const int64_t experts = std::min<int64_t>(num_slots, layer.num_experts);
  return !(keeps_up(up) && keeps_up(down)) &&
         experts * (bytes(up) + bytes(down)) >= kBytesForWideTeams &&
         10 * experts * fewest_tiles(layer) >= 9 * int64_t{gpu.multiprocessors};
}

int32_t choose_team(const Layer& layer, int64_t num_slots, const Machine& machine) {
  if (!machine.gpu || !has_fast_codes(layer.up) || !has_fast_codes(layer.down)) return 1;
  const bool pays = num_slots >= kSlotsForWideTeams * layer.num_experts ||
                    has_much_to_read(layer, num_slots, *machine.gpu);
  if (pays && ranks(layer) == 0 && fills_hopper(layer, machine)) return kWideTeamGroups;
  return num_slots > kSlotsForTeams * layer.num_experts ? kTeamGroups : 1;
}

int64_t most_streamed(const Layer& layer, const Machine& machine) {
  const int64_t experts = layer.num_experts;
  if (!machine.gpu) {
    if (machine.has_amx && layer.dtype() == DType::kBFloat16) return kStreamedBesideAmx * experts;
    return (layer.down.transposed ? kStreamedTransposedOnCpu : kStreamedOnCpu) * experts;
  }
  const auto is_slow = [](const Linear& of) { return of.packed.is_present && !has_fast_codes(of); };
  if (layer.packed_values() == 0 || is_slow(layer.up) || is_slow(layer.down))
    return kStreamedOnGpu * experts;
  if (ranks(layer) == 0 || !fills_hopper(layer, machine)) return kStreamedPackedOnGpu * experts;
  return std::min(kStreamedAdaptedOnHopper * experts, kMostStreamedRanks / ranks(layer));
}

Product stream_kernel(const Linear& linear, const ConstMatrix& in, int64_t width, int32_t team,
                      const Machine& machine) {
  if (!machine.gpu) return {Kernel::kCpuStream};
  if (team == kWideTeamGroups) return {Kernel::kWideTeamStream};
  if (!is_aligned(in)) return {Kernel::kPlainStream, "its inputs are not aligned to 16 bytes"};
  if (has_fast_codes(linear)) return {team > 1 ? Kernel::kTeamStream : Kernel::kPackedStream};
  if (linear.packed.is_present)
    return {Kernel::kPlainStream, "it needs 16-bit tokens, and regular rows and blocks of codes"};
  if (!is_aligned(linear.weight, linear.expert_stride) || (linear.transposed && width % 8 != 0))
    return {Kernel::kPlainStream, "the weight's rows are not aligned to 16 bytes"};
  if (in.dtype == DType::kFloat32)
    return {linear.transposed ? Kernel::kPlainStream : Kernel::kFloatStream};
  return {linear.transposed ? Kernel::kMnMajorStream : Kernel::kKMajorStream};
}

/// PyTorch's GEMM takes these in one launch. It is far faster on data-centre Blackwell.
bool prefers_torch(const Layer& layer, const Machine& machine) {
  const bool is_faster = machine.gpu && machine.gpu->capability / 10 == 10;
  const auto is_plain = [](const Linear& of) {
    return !of.packed.is_present && of.lora.a.rows == 0 && of.inputs() > 0 && of.inputs() % 8 == 0;
  };
  return machine.has_torch && machine.gemm != GemmOverride::kPortable &&
         (is_faster || machine.gemm == GemmOverride::kTorch) && layer.dtype() == DType::kBFloat16 &&
         layer.num_experts < 1024 && is_plain(layer.up) && is_plain(layer.down);
}

}  // namespace

Choice choose_stream(const Layer& layer, const Batch& batch, const Machine& machine) {
  const int32_t team = choose_team(layer, batch.num_slots(), machine);
  const ConstMatrix activated(nullptr, layer.dtype(), 0, layer.width());
  return {.path = Path::kStream,
          .obstacle = {},
          .up = stream_kernel(layer.up, batch.x, layer.width(), team, machine),
          .down = stream_kernel(layer.down, activated, layer.hidden(), team, machine),
          .team = team};
}

Choice choose(const Layer& layer, const Batch& batch, const Machine& machine) {
  const int64_t most_slots = layer.dtype() == DType::kFloat64
                                 ? -1
                                 : std::min(kMostStreamedSlots, most_streamed(layer, machine));
  const std::string_view obstacle = batch.trains     ? "a gradient is wanted"
                                    : !batch.has_ids ? "a plan was given, and no ids"
                                    : most_slots < 0 ? "the dtype is float64"
                                    : batch.num_slots() > most_slots
                                        ? "the batch has too many slots"
                                        : "";
  const auto gemm = [&](const Linear& linear) {
    const int64_t values =
        linear.packed.is_present
            ? layer.packed_values()
            : layer.num_experts * (layer.up.outputs() + layer.width()) * layer.hidden();
    return choose_gemm(linear, layer.num_experts, batch.num_rows(), values, machine);
  };
  Choice choice = obstacle.empty()
                      ? choose_stream(layer, batch, machine)
                      : Choice{prefers_torch(layer, machine) ? Path::kTorchGemm : Path::kGemm,
                               obstacle, gemm(layer.up), gemm(layer.down)};
  choice.most_streamed_slots = most_slots;
  if (layer.allows_fp8) {
    choice.fp8_obstacle = fp8_obstacle(layer, machine);
    if (choice.fp8_obstacle.empty() && choice.path == Path::kStream)
      choice.fp8_obstacle = "they would be no quicker for so few slots";
    if (choice.fp8_obstacle.empty()) choice.up = choice.down = {Kernel::kSm90Fp8Gemm};
  }
  if (choice.up.kernel == Kernel::kSm90PackedGemm)
    choice.activation_order = order_for(layer.down, choice.down.kernel);
  return choice;
}

std::string_view name_of(Kernel kernel) {
  // These are in the order of the enum.
  constexpr std::array<std::string_view, static_cast<size_t>(Kernel::kReorder) + 1> kNames{
      "CPU GEMM",
      "Hopper GEMM",
      "Hopper packed GEMM",
      "Hopper FP8 GEMM",
      "portable GEMM",
      "narrow portable GEMM",
      "unaligned portable GEMM",
      "CPU stream kernel",
      "K-major stream kernel",
      "MN-major stream kernel",
      "float32 stream kernel",
      "plain stream kernel",
      "packed stream kernel",
      "team stream kernel",
      "wide-team stream kernel",
      "rounding kernel",
      "reordering kernel"};
  static_assert(!kNames.back().empty());
  return kNames.at(static_cast<size_t>(kernel));
}

}  // namespace tokenyard::detail
