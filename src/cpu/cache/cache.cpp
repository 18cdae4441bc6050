// A cache on the CPU follows the same rules as one on a GPU.
#include <array>

#include "core/backend.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace {

struct OneThread {
  std::array<int32_t, 2> counters = {};

  static void for_each(int32_t count, auto body) {
    for (int32_t i = 0; i < count; ++i) body(i);
  }
  static void sync() {}
  static int32_t add(int32_t& word) { return word++; }
  static void raise(int32_t& word, int32_t value) { word = greater(word, value); }
  static uint64_t least(uint64_t value) { return value; }
};

}  // namespace

std::unique_ptr<Link> backend::open_link(const Cpu& /*device*/) { return std::make_unique<Link>(); }

void backend::place(const Cpu& /*device*/, const PlaceJob& job) {
  OneThread team;
  job.run(team);
}

void backend::fetch(const Cpu& device, const FetchJob& job) {
  cpu::for_each(device, job.state->num_moves, job.used_bytes, [&](int64_t i) {
    for (const Move& move = job.moves[i]; const Part& part : job.parts) {
      if (part.bytes > 0)
        std::memcpy(job.in_entry(move.to, part), job.source(move, part), part.bytes);
    }
  });
}

}  // namespace tokenyard::detail
