// The host twin of src/cuda/runtime/launch.cuh. Any stream but the null one runs the grid in
// reverse.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "core/device_info.h"
#include "cuda/runtime/block.h"
#include "runtime.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

template <auto Kernel, class... Args>
void launch(const Cuda& device, int64_t blocks, Block block, const Args&... args) {
  if (block.shared_bytes > device_info().shared_bytes)
    throw std::logic_error("too much shared memory");
  emulator::dynamic_shared = std::vector(block.shared_bytes, std::byte{0x7b});
  emulator::run_grid(blocks, block.threads, device.stream != nullptr, [&] { Kernel(args...); });
}

}  // namespace tokenyard::detail::cuda
