// The host twin of src/cuda/launch.cuh. Any stream but the null one runs the grid in reverse.
#pragma once

#include <cstdint>

#include "runtime.h"
#include "tokenyard/device.h"

namespace tokenyard::detail::cuda {

template <auto Kernel, class... Args>
void launch(const Cuda& device, int64_t blocks, int threads, const Args&... args) {
  emulator::run_grid(blocks, threads, device.stream != nullptr, [&] { Kernel(args...); });
}

}  // namespace tokenyard::detail::cuda
