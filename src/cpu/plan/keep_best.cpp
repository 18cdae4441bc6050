// This drops slots by priority on the host. A thread takes whole experts.
#include <algorithm>
#include <array>
#include <span>

#include "core/backend.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace {

void keep_best_of(const KeepJob& job, int32_t expert) {
  const PlanJob& plan = job.plan;
  const std::span queue(job.queue + job.starts[expert], job.queue + job.starts[expert + 1]);
  const auto asked = static_cast<int32_t>(queue.size());
  const auto key = [&](int32_t slot) {
    const auto k = static_cast<int32_t>(job.priorities.cols);
    return job.key(cpu::float_at<double>(job.priorities, slot / k, slot % k));
  };

  // This finds the lowest key that is kept, and how many slots with that very key are.
  uint64_t lowest = 0;
  int32_t ties = plan.capacity;
  for (int shift = 56; asked > plan.capacity && shift >= job.lowest_bit(); shift -= 8) {
    std::array<int32_t, 256> counts{};
    for (const int32_t slot : queue) {
      const uint64_t prefix = (key(slot) ^ lowest) >> shift;
      if (prefix < 256) ++counts[prefix];
    }
    uint64_t digit = 255;
    for (; counts[digit] < ties; --digit) ties -= counts[digit];
    lowest |= digit << shift;
  }

  const int32_t offset = expert * plan.segment_size(asked);
  plan.record_expert(expert, offset, asked);
  std::fill_n(plan.sources + offset, plan.segment_size(asked), -1);
  int32_t assigned = 0;
  for (const int32_t slot : queue) {
    const uint64_t own = key(slot);
    const bool stays = own > lowest || (own == lowest && ties-- > 0);
    plan.assign_row(slot, offset, stays ? assigned++ : plan.capacity);
  }
}

}  // namespace

size_t backend::keep_bytes(const Cpu&, int32_t) { return 0; }

void backend::keep_best(const Cpu& device, const KeepJob& job, Arena) {
  const IdSequence& experts = job.plan.experts;
  cpu::for_each(device, experts.limit, int64_t{32} * job.starts[experts.limit] / experts.limit,
                [&](int64_t expert) { keep_best_of(job, static_cast<int32_t>(expert)); });
}

}  // namespace tokenyard::detail
