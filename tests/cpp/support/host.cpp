// The CPU back end and, unless it is left out, the emulated GPU in both thread orders.
#include <algorithm>
#include <thread>

#include "support/backends.h"

namespace tokenyard::test {
namespace {

void on_three_threads(int64_t count, int64_t, const RangeBody& body) {
  const std::jthread last(body, count * 2 / 3, count);
  const std::jthread middle(body, count / 3, count * 2 / 3);
  body(0, count / 3);
}

}  // namespace

std::vector<Backend> backends() {
  std::vector<Backend> all = {{"cpu", Cpu{}}, {"cpu_threads", Cpu{on_three_threads}}};
#ifdef TOKENYARD_EMULATED
  static int any_stream = 0;
  all.push_back({"emulated", Cuda{}});
  all.push_back({"emulated_reversed", Cuda{&any_stream}});
#endif
  return all;
}

std::string unavailable() { return ""; }
void* allocate(size_t bytes) { return ::operator new(bytes); }
void release(void* memory) { ::operator delete(memory); }
void synchronize() {}

}  // namespace tokenyard::test
