// This file adds layers to a cache, and lays out its memory for them.
#include <algorithm>
#include <memory>

#include "core/cache/cache.h"
#include "core/experts/layer.h"
#include "tokenyard/cache.h"

namespace tokenyard {
namespace detail {
namespace {

constexpr Check kCheck("ExpertCache");
/// Parts start on a cache line.
constexpr int64_t kPartAlignment = 128;
/// Pinning takes whole pages, which may be this large.
constexpr size_t kPageBytes = 64 << 10;

/// This calls visit(data, its stride from one expert to the next, one expert's matrix) for each
/// array of a weight. The first two may be changed.
template <class Visit>
void for_each_part(Linear& linear, Visit visit) {
  Packed& packed = linear.packed;
  if (!packed.is_present) return visit(linear.weight.data, linear.expert_stride, linear.weight);
  const auto& [data, dtype, rows, cols, stride] = packed.scales;
  visit(packed.codes.data, packed.expert_stride, packed.codes);
  visit(packed.scales.data, packed.scale_stride,
        ConstMatrix(data, dtype, packed.blocks_down, cols, stride));
  if (packed.zeros != nullptr) {
    visit(packed.zeros, packed.zero_stride,
          ConstMatrix(packed.zeros, DType::kByte, packed.blocks_down, cols, stride));
  }
  if (packed.row_scales != nullptr) {
    visit(packed.row_scales, packed.row_scale_stride,
          ConstMatrix(packed.row_scales, DType::kFloat32, 1, packed.rows));
  }
}

void list_parts(CachedLayer& layer, const Link& link) {
  const auto add = [&](const void* data, int64_t stride, const ConstMatrix& one) {
    const int64_t size = size_of(one.dtype);
    const int64_t bytes = ((one.rows - 1) * one.stride + one.cols) * size;
    if (one.rows * one.cols == 0) kCheck.fail("a weight is empty");
    Part part{static_cast<const std::byte*>(data), layer.num_experts > 1 ? stride * size : bytes,
              bytes, layer.fetch.used_bytes};
    kCheck.range("the bytes from one expert to the next", part.stride, bytes);
    layer.parts.push_back(part);
    const std::byte* last = part.source + (layer.num_experts - 1) * part.stride + bytes - 1;
    part.source = link.mapped(part.source);
    if (part.source == nullptr || link.mapped(last) == nullptr)
      kCheck.fail("a weight is not in pinned memory. Pass its memory to pin() first");
    layer.fetch.parts[layer.parts.size() - 1] = part;
    layer.fetch.used_bytes += round_up(bytes, kPartAlignment);
    layer.expert_bytes += bytes;
  };
  for (CachedWeight& weight : layer.weights) for_each_part(weight.on_host, add);
}

void make_notes(CachedLayer& layer, Link& link) {
  const auto bytes = round_up(layer.num_experts * int64_t{sizeof(int32_t) + 1}, kPageBytes);
  layer.notes.resize(bytes + kPageBytes);
  void* start = layer.notes.data();
  size_t room = layer.notes.size();
  const auto* pages = static_cast<std::byte*>(std::align(kPageBytes, bytes, start, room));
  link.pin({pages, static_cast<size_t>(bytes)});
  layer.tags = static_cast<int32_t*>(start);
  std::fill_n(layer.tags, layer.num_experts, layer.number);
  layer.hints = reinterpret_cast<uint8_t*>(layer.tags + layer.num_experts);
  layer.mapped_hints = reinterpret_cast<uint8_t*>(
      const_cast<std::byte*>(link.mapped(reinterpret_cast<std::byte*>(layer.hints))));
}

/// This is a cache's memory for some layers. The tables come first, and the entries fill the rest.
struct Layout {
  CacheTables tables;
  int64_t entry_bytes = 0;
  int64_t table_bytes = 0;
  std::byte* entries = nullptr;

  Layout(std::span<std::byte> memory, const std::deque<CachedLayer>& layers) {
    int64_t experts = 0;
    for (const CachedLayer& layer : layers) {
      experts += layer.num_experts;
      tables.layer_size = greater(tables.layer_size, layer.num_experts);
      entry_bytes = greater(entry_bytes, layer.fetch.used_bytes);
    }
    tables.num_experts = kCheck.range("the number of all experts", experts, 0, 1 << kEntryBits);
    Arena arena(memory);
    tables.state = arena.take<CacheState>(1);
    tables.heats = arena.take<int64_t>(experts);
    for (int32_t** table : {&tables.entries, &tables.owners, &tables.tags})
      *table = arena.take<int32_t>(experts);
    tables.chosen = arena.take<int32_t>(tables.layer_size);
    tables.moves = arena.take<Move>(tables.layer_size);
    entries = static_cast<std::byte*>(arena.matrix(DType::kByte, 0, 0).data);
    table_bytes = static_cast<int64_t>(arena.bytes());
    tables.size =
        static_cast<int32_t>(lesser((std::ssize(memory) - table_bytes) / entry_bytes, experts));
    const int32_t banks = tables.size == experts ? 0 : lesser(tables.size / tables.layer_size, 2);
    tables.kept = tables.size - banks * tables.layer_size;
  }
};

}  // namespace

const CachedLayer& Cache::add(const Device& device, const Linear& up, const Linear& down,
                              int32_t num_experts) {
  const Lease lease(mutex_);
  if (!enter(device) || was_captured_)
    kCheck.fail("no layer can be added once a call has been captured in a graph");
  const int32_t number = static_cast<int32_t>(layers_.size());
  CachedLayer& layer = layers_.emplace_back();
  try {
    layer.number = number, layer.first = tables_.num_experts, layer.num_experts = num_experts;
    layer.weights = {{{this, &layer, up, up}, {this, &layer, down, down}}};
    list_parts(layer, *link_);
    if (const Layout layout(memory_, layers_); layout.tables.size < layout.tables.layer_size) {
      const int64_t layer_bytes = layout.entry_bytes * layout.tables.layer_size;
      kCheck.fail("the cache has ", std::ssize(memory_), " bytes, but a layer needs ", layer_bytes,
                  ", and its tables ", layout.table_bytes,
                  " so far. Make it larger: from two layers on, it copies while it computes");
    }
    make_notes(layer, *link_);
  } catch (...) {
    layers_.pop_back();
    throw;
  }
  lay_out(device);
  return layer;
}

void Cache::lay_out(const Device& device) {
  unlock_bank(device);
  if (has_run_) copied_bytes_ += link_->read(&tables_.state->fetched_bytes);
  const Layout layout(memory_, layers_);
  tables_ = layout.tables;
  banked_ = {-1, -1}, last_swept_ = -1, has_run_ = false;
  for (CachedLayer& layer : layers_) {
    FetchJob& fetch = layer.fetch;
    fetch.state = tables_.state, fetch.moves = tables_.moves;
    fetch.memory = layout.entries, fetch.entry_bytes = layout.entry_bytes;
    std::fill_n(layer.hints, layer.num_experts, 0);
    auto part = layer.parts.begin();
    const auto move_in = [&]<class T>(const T*& data, int64_t& stride, const ConstMatrix& one) {
      stride = layout.entry_bytes / size_of(one.dtype);
      data = reinterpret_cast<const T*>(fetch.in_entry(0, *part++));
    };
    for (CachedWeight& weight : layer.weights) {
      Linear& linear = weight.in_cache = weight.on_host;
      linear.entries = linear.packed.entries = {tables_.entries + layer.first, tables_.size};
      for_each_part(linear, move_in);
    }
  }
  const PlaceJob clear{PlaceJob::Kind::kClear, tables_};
  std::visit([&](const auto& on) { backend::place(on, clear); }, device);
}

}  // namespace detail

Experts ExpertCache::offload(const Device& device, const Experts& experts) {
  if (experts.up.cached != nullptr || experts.down.cached != nullptr)
    detail::kCheck.fail("the layer is offloaded already");
  const auto checked = [&](std::string_view name, ExpertLinear linear) {
    linear.bias.reset(), linear.lora.reset();
    return checked_linear(detail::kCheck, name, "", linear, experts.count, linear.weight.dtype);
  };
  const detail::Linear up = checked("w_up", experts.up);
  const detail::Linear down = checked("w_down", experts.down);
  const auto& weights = cache_->add(device, up, down, static_cast<int32_t>(experts.count)).weights;
  Experts offloaded = experts;
  offloaded.up.cached = &weights.front(), offloaded.down.cached = &weights.back();
  return offloaded;
}

}  // namespace tokenyard
