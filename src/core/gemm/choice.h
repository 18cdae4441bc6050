// Which kernel runs. These are pure functions of shapes and of the device, and time nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "core/device_info.h"
#include "core/gemm/job.h"
#include "tokenyard/detail/layer_path.h"

namespace tokenyard::detail {

enum class GemmOverride : uint8_t { kAuto, kPortable, kTorch };

/// TOKENYARD_GEMM, as it was at the first call. It throws for an unknown value.
GemmOverride gemm_override();
std::string_view name_of(GemmOverride choice);

/// Absent on the CPU.
std::optional<DeviceInfo> gpu_of(const Device& device);

LayerPath choose_path(const LayerShape& shape, const std::optional<DeviceInfo>& gpu,
                      GemmOverride choice, bool cpu_has_amx = false);

struct TeamShape {
  int64_t num_slots;
  int32_t num_experts;
  Linear up;
  Linear down;
  bool has_lora = false;
};

/// Whether Hopper's own stream kernel takes these weights.
bool suits_wide_teams(const TeamShape& shape, const std::optional<DeviceInfo>& gpu,
                      GemmOverride choice);

/// StreamJob's `team`.
int32_t choose_team(const TeamShape& shape, const std::optional<DeviceInfo>& gpu,
                    GemmOverride choice);

/// The values of a layer's packed weights that may be unpacked at a time, or 0. See unpacking.h.
int64_t unpacked_values(const Device& device, int64_t num_rows, int32_t num_experts,
                        const Linear& up, const Linear& down);
/// Whether the dense GEMM would take the same kernel, and so give the same bits.
bool can_unpack(const Linear& linear, int32_t num_experts);

enum class GemmKernel : uint8_t { kPortable, kSm90 };

/// It does not look at the number of rows, so a token's bits do not depend on its batch.
GemmKernel choose_kernel(const GemmJob& job, const DeviceInfo& gpu, GemmOverride choice);

constexpr int kNarrowColumns = 64;
/// Whether it is like a LoRA's products, whose time is that of reading their rows. Wide tiles would
/// spend longer on zeros.
bool is_narrow(const GemmJob& job);

/// Whether every row of the GEMM's two operands is made of aligned 16-byte vectors.
bool has_aligned_operands(const GemmJob& job);

}  // namespace tokenyard::detail
