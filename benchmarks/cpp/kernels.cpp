// The CPU kernels beside memcpy, in bytes read plus bytes written per second. All memory is mapped
// beforehand, so page faults do not count.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "tokenyard/tokenyard.h"

namespace {

namespace ty = tokenyard;
using ty::DType;

constexpr int64_t kHidden = 2048;
constexpr int64_t kExperts = 128;
constexpr int64_t kChoices = 8;

struct Buffer {
  std::vector<std::byte> bytes;
  ty::Matrix view;

  /// 0x3c3c... is a small, normal number in every float type.
  Buffer(DType dtype, int64_t rows, int64_t cols)
      : bytes(rows * cols * (dtype == DType::kFloat32 ? 4 : 2), std::byte{0x3c}),
        view(bytes.data(), dtype, rows, cols) {}

  [[nodiscard]] int64_t size() const { return std::ssize(bytes); }
};

struct Problem {
  ty::Cpu cpu;
  int64_t tokens;
  int64_t slots = tokens * kChoices;
  std::vector<int32_t> ids, slot_rows, sources, counts, offsets, demand;
  std::vector<std::byte> scratch;
  Buffer x, rows, other_rows, weights, dots;
  ty::Plan plan{tokens, kChoices, slot_rows, sources, counts, offsets, demand};

  Problem(DType dtype, int64_t num_tokens, int num_threads)
      : cpu{ty::threads(num_threads)},
        tokens(num_tokens),
        ids(slots),
        slot_rows(slots),
        sources(slots),
        counts(kExperts),
        offsets(kExperts + 1),
        demand(kExperts),
        scratch(std::max(ty::plan_scratch_bytes(cpu, tokens, kChoices, kExperts),
                         ty::scatter_combine_scratch_bytes(cpu, slots, tokens))),
        x(dtype, tokens, kHidden),
        rows(dtype, slots, kHidden),
        other_rows(dtype, slots, kHidden),
        weights(DType::kFloat32, tokens, kChoices),
        dots(DType::kFloat32, tokens, kChoices) {
    std::mt19937 random(0);
    for (int32_t& id : ids) id = static_cast<int32_t>(random() % kExperts);
    make_plan();
  }

  // Each of these returns the bytes that it must move.

  int64_t copy() {
    cpu.parallel_for(rows.size(), 1 << 16, [&](int64_t begin, int64_t end) {
      std::memcpy(&other_rows.bytes[begin], &rows.bytes[begin], end - begin);
    });
    return 2 * rows.size();
  }

  int64_t make_plan() {
    ty::plan(cpu, {ids.data(), DType::kInt32, tokens, kChoices}, kExperts, plan, scratch);
    return 3 * slots * 4;
  }

  int64_t dispatch() {
    ty::dispatch(cpu, x.view, plan, rows.view);
    return x.size() + rows.size();
  }

  int64_t combine() {
    ty::combine(cpu, rows.view, plan, x.view, weights.view);
    return x.size() + rows.size();
  }

  int64_t combine_backward() {
    ty::combine_backward(cpu, x.view, rows.view, plan, weights.view, dots.view, other_rows.view);
    return x.size() + 2 * rows.size();
  }

  int64_t scatter_combine() {
    std::ranges::transform(sources, ids.begin(), [](int32_t slot) { return slot / kChoices; });
    ty::scatter_combine(cpu, rows.view, {ids.data(), DType::kInt32, slots, 1}, x.view, scratch);
    return x.size() + rows.size();
  }
};

void add(const std::string& name, DType dtype, int64_t (Problem::*run)()) {
  const auto measure = [=](benchmark::State& state) {
    Problem problem(dtype, state.range(0), static_cast<int>(state.range(1)));
    int64_t bytes = 0;
    for ([[maybe_unused]] auto iteration : state) bytes += (problem.*run)();
    state.SetBytesProcessed(bytes);
  };
  // The first size stays in the cache. 0 threads is one per core.
  benchmark::RegisterBenchmark(name.c_str(), measure)
      ->ArgNames({"tokens", "threads"})
      ->Args({4, 1})
      ->Args({4096, 0})
      ->UseRealTime()
      ->Unit(benchmark::kMicrosecond);
}

}  // namespace

int main(int argc, char** argv) {
  add("memcpy", DType::kBFloat16, &Problem::copy);
  add("plan", DType::kBFloat16, &Problem::make_plan);
  for (const auto& [dtype, suffix] : {std::pair{DType::kBFloat16, "/bf16"},
                                      {DType::kFloat16, "/f16"},
                                      {DType::kFloat32, "/f32"}}) {
    add(std::string("dispatch") + suffix, dtype, &Problem::dispatch);
    add(std::string("combine") + suffix, dtype, &Problem::combine);
    add(std::string("combine_backward") + suffix, dtype, &Problem::combine_backward);
    add(std::string("scatter_combine") + suffix, dtype, &Problem::scatter_combine);
  }
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  benchmark::AddCustomContext("cpu_isa", std::string(ty::build_info().cpu_isa));
  benchmark::RunSpecifiedBenchmarks();
}
