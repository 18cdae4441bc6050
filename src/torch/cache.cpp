// These operators keep Python's ExpertCaches, each of which is known by the address of its memory.
#include <map>
#include <mutex>

#include "linear.h"

namespace tokenyard::binding {
namespace {

struct Holder {
  /// The cache's memory and the pinned buffers must outlast it.
  std::vector<Tensor> tensors;
  ExpertCache cache;

  Holder(const Call& call, const Tensor& memory)
      : tensors{memory}, cache(call.device(), bytes_of(memory)) {}

  static std::span<std::byte> bytes_of(const Tensor& flat) {
    return {static_cast<std::byte*>(flat.mutable_data_ptr()), static_cast<size_t>(flat.numel())};
  }
};

struct Ticket {
  const void* cache;
  const detail::CachedWeight* weight;
};

struct Registry {
  std::mutex mutex;
  std::map<const void*, Holder> holders;
  std::map<const void*, Ticket> tickets;
};

/// It is never destroyed, since CUDA and Python may be gone by then.
Registry& registry() {
  static Registry& all = *new Registry;
  return all;
}

Holder& holder_of(const Tensor& memory) {
  const std::scoped_lock lock(registry().mutex);
  return registry().holders.at(memory.const_data_ptr());
}

void open_op(const Tensor& memory) {
  const Call call("ExpertCache", "device", memory);
  const std::scoped_lock lock(registry().mutex);
  registry().holders.try_emplace(memory.const_data_ptr(), call, memory);
}

void close_op(const Tensor& memory) {
  const void* key = memory.const_data_ptr();
  decltype(Registry::holders)::node_type closed;  // It waits for the device, outside the lock.
  const std::scoped_lock lock(registry().mutex);
  closed = registry().holders.extract(key);
  std::erase_if(registry().tickets, [&](const auto& entry) { return entry.second.cache == key; });
}

void pin_op(const Tensor& memory, const Tensor& host) {
  Holder& holder = holder_of(memory);
  holder.cache.pin(Holder::bytes_of(host));
  const std::scoped_lock lock(registry().mutex);
  holder.tensors.push_back(host);
}

int64_t fetched_bytes_op(const Tensor& memory) { return holder_of(memory).cache.fetched_bytes(); }

struct OffloadArguments {
  Tensor memory;
  LinearArguments up;
  LinearArguments down;

  void visit(auto&& field) {
    field("memory", memory);
    up.WeightArguments::visit([&](Name name, auto& value) { field(name, value, "up_"); });
    down.WeightArguments::visit([&](Name name, auto& value) { field(name, value, "down_"); });
  }
};

std::tuple<> offload_op(OffloadArguments& given, const Tensor& up, const Tensor& down) {
  Call host("offload", "w_up", given.up.weight);
  const Experts experts{given.up.weight.size(0),
                        linear_of(host, "w_up", given.up, DType::kFloat32, false),
                        linear_of(host, "w_down", given.down, DType::kFloat32, false)};
  const Call call("offload", "device", given.memory);
  const Experts offloaded = holder_of(given.memory).cache.offload(call.device(), experts);
  const std::scoped_lock lock(registry().mutex);
  registry().tickets[up.const_data_ptr()] = {given.memory.const_data_ptr(), offloaded.up.cached};
  registry().tickets[down.const_data_ptr()] = {given.memory.const_data_ptr(),
                                               offloaded.down.cached};
  return {};
}

}  // namespace

const detail::CachedWeight* cached_weight(const Call& call, Name name, const Tensor& ticket) {
  const std::scoped_lock lock(registry().mutex);
  const auto found = registry().tickets.find(ticket.const_data_ptr());
  if (found == registry().tickets.end())
    call.fail(name, " is a copy of an offloaded weight, which no cache knows");
  return found->second.weight;
}

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library, {{"open_cache", "(Tensor memory) -> ()", boxed<open_op>},
                   {"close_cache", "(Tensor memory) -> ()", boxed<close_op>},
                   {"pin", "(Tensor memory, Tensor host) -> ()", boxed<pin_op>},
                   {"fetched_bytes", "(Tensor memory) -> int", boxed<fetched_bytes_op>},
                   record_operator<offload_op, OffloadArguments>(
                       "offload", ", Tensor up_ticket, Tensor down_ticket) -> ()")});
}

}  // namespace tokenyard::binding
