// These functions choose every kernel of the expert layer. They are pure, and time nothing.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/choice/kernel.h"
#include "core/device_info.h"
#include "core/experts/layer.h"

namespace tokenyard::detail {

/// These are the values of TOKENYARD_GEMM, in the order of their names.
enum class GemmOverride : uint8_t { kAuto, kPortable, kTorch };
constexpr std::array<std::string_view, 3> kGemmOverrides{"auto", "portable", "torch"};

/// This reads the variable at the first call, and throws for an unknown value.
GemmOverride gemm_override();

struct Machine {
  std::optional<DeviceInfo> gpu;
  GemmOverride gemm = GemmOverride::kAuto;
  bool has_amx = false;
  /// Only Python can call PyTorch's grouped GEMM.
  bool has_torch = false;
};

Machine machine_of(const Device& device);

struct Batch {
  /// Its data may be null, which counts as aligned. Alignment changes no size of scratch.
  ConstMatrix x = {};
  int64_t k = 0;
  bool has_ids = false;
  /// These are the rows of a ready plan, if there is one.
  std::optional<int64_t> plan_rows = std::nullopt;
  bool trains = false;

  [[nodiscard]] int64_t num_slots() const { return x.rows * k; }
  [[nodiscard]] int64_t num_rows() const { return plan_rows.value_or(num_slots()); }
};

/// This says how one weight is multiplied.
struct Product {
  Kernel kernel = Kernel::kCpuGemm;
  /// This is what rules out a quicker kernel, if anything does.
  std::string_view obstacle = {};
  /// If this is not 0, a GEMM runs on so many experts at a time, dequantised or padded in scratch.
  int32_t staged_experts = 0;
};

/// In these operands of a GemmJob, zeros fill up the last vector of each row.
struct Padding {
  bool rows = false;
  bool right = false;
  bool weight = false;
};

enum class Path : uint8_t { kStream, kGemm, kTorchGemm };

struct Choice {
  Path path;
  /// This is what rules out streaming, if anything does.
  std::string_view obstacle;
  Product up;
  Product down;
  /// A batch with ids and without gradients is streamed up to this many slots. It may be -1.
  int64_t most_streamed_slots = -1;
  /// This is StreamJob's `team`.
  int32_t team = 1;
  /// Hopper's packed GEMM writes the activations in the order in which it will read them.
  KOrder activation_order = {};
  /// This is what rules out FP8 products, if they are allowed.
  std::string_view fp8_obstacle = {};

  [[nodiscard]] bool has_fp8_products() const { return up.kernel == Kernel::kSm90Fp8Gemm; }
};

Choice choose(const Layer& layer, const Batch& batch, const Machine& machine);
/// This is what `choose` returns where it streams. `decode` takes it for any batch.
Choice choose_stream(const Layer& layer, const Batch& batch, const Machine& machine);

/// This is the GEMM for one weight of a call whose weights hold `all_values` in all.
Product choose_gemm(const Linear& linear, int32_t num_experts, int64_t num_rows, int64_t all_values,
                    const Machine& machine);
/// This is the same choice once a job's other operands are known, whose alignment is the caller's.
/// It does not look at the number of rows, so a token's bits do not depend on its batch.
Product choose_gemm(const GemmJob& given, const Machine& machine, Padding padding = {});

/// A GPU's GEMMs first copy rows that are no multiple of 16 bytes to rows of this many values.
int64_t padded_cols(int64_t cols, DType dtype, const Machine& machine);
/// This counts the values that one expert of a weight takes in scratch.
int64_t staged_values(const Linear& linear, const Machine& machine);

/// This is what keeps a layer's four products from running in FP8, if anything does.
std::string_view fp8_obstacle(const Layer& layer, const Machine& machine);

/// This says whether rows are made of aligned 16-byte vectors, and their stride fits 32 bits.
bool is_aligned(const ConstMatrix& matrix, int64_t expert_stride = 0);
/// This says whether a GPU's fast kernels can dequantise the weight.
bool has_fast_codes(const Linear& linear);

}  // namespace tokenyard::detail
