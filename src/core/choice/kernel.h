#pragma once

#include <stdexcept>
#include <string>

#include "core/gemm/job.h"

namespace tokenyard::detail {

enum class Kernel : uint8_t {
  kCpuGemm,
  kSm90Gemm,
  kSm90PackedGemm,
  kSm90Fp8Gemm,
  kPortableGemm,
  kNarrowGemm,
  kUnalignedGemm,
  kCpuStream,
  kKMajorStream,
  kMnMajorStream,
  kFloatStream,
  kPlainStream,
  kPackedStream,
  kTeamStream,
  kWideTeamStream,
  kRound,
  kReorder,
};

/// A job of at most this many columns is like a LoRA's, whose time is that of reading its rows.
constexpr int kNarrowColumns = 64;
/// The portable GEMM's tiles have so many columns.
constexpr int kPortableColumns = 256;

std::string_view name_of(Kernel kernel);

/// This is the order in which a kernel takes a weight's inputs.
inline KOrder order_for(const Linear& linear, Kernel kernel) {
  return {kernel == Kernel::kSm90PackedGemm && !linear.transposed ? linear.packed.codes_per_byte
                                                                  : 0};
}

/// A launcher calls this for a form that it lacks, rather than leave its output unwritten.
[[noreturn]] inline void lacks_form(Kernel kernel) {
  throw std::logic_error("tokenyard: the " + std::string(name_of(kernel)) + " lacks this form");
}

}  // namespace tokenyard::detail
