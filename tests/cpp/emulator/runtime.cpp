#include "runtime.h"

#include <ucontext.h>

#include <cstddef>
#include <deque>
#include <stdexcept>
#include <vector>

#include "core/backend.h"
#include "core/device_info.h"

// Null unless AddressSanitizer is linked.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): its names
extern "C" [[gnu::weak]] void __sanitizer_start_switch_fiber(void**, const void*, size_t);
extern "C" [[gnu::weak]] void __sanitizer_finish_switch_fiber(void*, const void**, size_t*);
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace emulator {
namespace {

constexpr int kWarp = 32;
constexpr size_t kStackBytes = 64 << 10;

enum class State : uint8_t { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Context {
  std::array<void*, 5> jump{};
  const void* stack = nullptr;
  size_t stack_bytes = 0;
};

struct Fiber {
  std::vector<std::byte> stack = std::vector<std::byte>(kStackBytes);
  Context context{.stack = stack.data(), .stack_bytes = kStackBytes};
  ucontext_t entry{};
  bool started = false;
  bool awaited = false;
  State state = State::kDone;
  uint64_t offered = 0;
};

Context scheduler;
std::deque<Fiber> fibers;
const std::function<void()>* current_kernel = nullptr;
WarpValues published;

/// Jumps, unlike swapcontext, make no system call. `entry` is for a fiber's first turn.
[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Context& target, const ucontext_t* entry) {
  if (__sanitizer_start_switch_fiber != nullptr) {
    static void* unused_fake_stack = nullptr;
    __sanitizer_start_switch_fiber(&unused_fake_stack, target.stack, target.stack_bytes);
  }
  if (entry != nullptr) setcontext(entry);
  __builtin_longjmp(target.jump.data(), 1);
}

void arrive(Context* came_from) {
  if (__sanitizer_finish_switch_fiber == nullptr) return;
  __sanitizer_finish_switch_fiber(nullptr, came_from != nullptr ? &came_from->stack : nullptr,
                                  came_from != nullptr ? &came_from->stack_bytes : nullptr);
}

[[gnu::noinline]] void switch_context(Context& from, Context& to, const ucontext_t* entry) {
  if (__builtin_setjmp(from.jump.data()) == 0) jump_to(to, entry);
  arrive(nullptr);
}

void suspend(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  switch_context(self.context, scheduler, nullptr);
}

void fiber_main() {
  arrive(&scheduler);
  for (;;) {
    (*current_kernel)();
    suspend(State::kDone);
  }
}

[[gnu::noinline]] void prepare(Fiber& fiber) {
  getcontext(&fiber.entry);
  fiber.entry.uc_stack = {.ss_sp = fiber.stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&fiber.entry, fiber_main, 0);
  fiber.started = true;
}

void resume(int thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  const bool is_first = !fiber.started;
  if (is_first) prepare(fiber);
  switch_context(scheduler, fiber.context, is_first ? &fiber.entry : nullptr);
}

/// Runs a warp to its next block barrier, and returns whether it got to one.
bool run_warp(int first, bool reversed) {
  for (;;) {
    bool at_warp = false;
    bool at_block = false;
    for (int i = 0; i < kWarp; ++i) {
      const int thread = first + (reversed ? kWarp - 1 - i : i);
      if (fibers[thread].state != State::kDone) resume(thread);
      at_warp |= fibers[thread].state == State::kAtWarpBarrier;
      at_block |= fibers[thread].state == State::kAtBlockBarrier;
    }
    if (!at_warp) return at_block;
    if (at_block) throw std::logic_error("a warp's lanes wait at different barriers");
    for (int lane = 0; lane < kWarp; ++lane) {
      const Fiber& fiber = fibers[first + lane];
      published[lane] = fiber.state == State::kDone ? 0 : fiber.offered;
    }
  }
}

void run_block(int threads, bool reversed) {
  for (int thread = 0; thread < threads; ++thread) {
    fibers[thread].state = State::kReady;
    fibers[thread].awaited = false;
  }
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (int first = 0; first < threads; first += kWarp) {
      waiting |= run_warp(reversed ? threads - kWarp - first : first, reversed);
    }
  }
  for (int thread = 0; thread < threads; ++thread) {
    if (!fibers[thread].awaited) throw std::logic_error("a thread never called await_inputs");
  }
}

}  // namespace

const WarpValues& exchange(uint64_t value) {
  fibers[threadIdx.x].offered = value;
  suspend(State::kAtWarpBarrier);
  return published;
}

void note_await() { fibers[threadIdx.x].awaited = true; }

void run_grid(int64_t blocks, int threads, bool reversed, const std::function<void()>& kernel) {
  if (threads % kWarp != 0 || threads > 1024) throw std::logic_error("unsupported block size");
  if (std::ssize(fibers) < threads) fibers.resize(threads);
  current_kernel = &kernel;
  gridDim.x = static_cast<uint32_t>(blocks);
  blockDim.x = threads;
  for (int64_t block = 0; block < blocks; ++block) {
    blockIdx.x = static_cast<uint32_t>(reversed ? blocks - 1 - block : block);
    run_block(threads, reversed);
  }
}

}  // namespace emulator

/// It has the least shared memory of any GPU that we support.
// It has so few multiprocessors that persistent blocks take many turns on small inputs.
tokenyard::detail::DeviceInfo tokenyard::detail::device_info() {
  return {
      .capability = 86, .multiprocessors = 2, .shared_bytes = 99 << 10, .runs_sm90_gemms = false};
}

std::unique_ptr<tokenyard::detail::Link> tokenyard::detail::backend::open_link(const Cuda&) {
  return std::make_unique<Link>();
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): CUDA's names
void __syncthreads() { emulator::suspend(emulator::State::kAtBlockBarrier); }
void __syncwarp() { emulator::exchange(0); }
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
