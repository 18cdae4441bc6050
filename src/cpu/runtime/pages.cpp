#include "cpu/runtime/pages.h"

#include <atomic>
#include <cstdint>

#include "cpu/runtime/parallel.h"

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

namespace tokenyard::detail::cpu {

void map_pages([[maybe_unused]] const Cpu& device, [[maybe_unused]] const Matrix& out) {
#ifdef __linux__
  constexpr int64_t kHugePage = 2 << 20;
  const int64_t bytes = out.rows * out.cols * size_of(out.dtype);
  if (out.stride != out.cols || bytes < 2 * kHugePage) return;
  auto* data = static_cast<uint8_t*>(out.data);
  const auto head = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  const int64_t body = (bytes - head) / kHugePage * kHugePage;
  unsigned char is_mapped = 0;
  if (mincore(data + head + body - kHugePage, 1, &is_mapped) != 0 || (is_mapped & 1) != 0) return;
  if (madvise(data + head, body, MADV_HUGEPAGE) != 0) return;

  // Left to the kernels, several threads would each clear the same huge page, and all but one in
  // vain.
  const auto touch = [&](int64_t offset) {
    std::atomic_ref(data[offset]).fetch_or(0, std::memory_order_relaxed);
  };
  for_each(device, body / kHugePage, kHugePage,
           [&](int64_t page) { touch(head + page * kHugePage); });
  const int64_t small = sysconf(_SC_PAGESIZE);
  for_each(device, (bytes - body) / small, small,
           [&](int64_t page) { touch(page * small + (page * small < head ? 0 : body)); });
#endif
}

}  // namespace tokenyard::detail::cpu
