// The CPU back end and, unless it is left out, the emulated GPU in both thread orders.
#include "support/backends.h"

namespace tokenyard::test {
std::vector<Backend> backends() {
  std::vector<Backend> all = {{"cpu", Cpu{}}, {"cpu_threads", Cpu{threads(3)}}};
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
