// This is a streamed product on the host. A thread takes whole tiles of outputs for a group of
// slots with one expert, so no sum depends on the thread count.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>
#include <utility>

#include "core/backend.h"
#include "cpu/formats/dequantize.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/isa.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {
namespace cpu {
namespace {

/// So many outputs pay for starting the streams of weights, and for widening the inputs. Transposed
/// weights need more, and are read fastest in whole rows.
constexpr int kTileOutputs = 256;
constexpr int kTransposedTileOutputs = simd::StreamArgs::kMostOutputs;
/// With fewer of those wide tiles than this, a large CPU's threads would end far apart.
constexpr int kFewTransposedTiles = 96;
static_assert(kGroupSlots == simd::StreamArgs::kMostInputs);

int members(const SlotGroup& group) {
  return static_cast<int>(std::ranges::find(group.slots, -1) - group.slots);
}

/// This fills job.rows and job.groups. The groups come first, then the spare entries.
void list_groups(const StreamJob& job) {
  int32_t* const end = job.rows + job.num_slots();
  std::iota(job.rows, end, 0);
  std::sort(job.rows, end, [&](int32_t a, int32_t b) {
    return std::pair(job.expert(a), a) < std::pair(job.expert(b), b);
  });
  std::fill_n(job.groups, job.most_groups(), SlotGroup::spare());
  SlotGroup* group = job.groups;
  for (const int32_t slot : std::span(job.rows, end)) {
    if (job.expert(slot) < 0) continue;
    if (group->expert >= 0 && (group->expert != job.expert(slot) || members(*group) == kGroupSlots))
      ++group;
    group->expert = job.expert(slot);
    group->slots[members(*group)] = slot;
  }
  for (int32_t slot = 0; slot < job.num_slots(); ++slot)
    job.rows[slot] = job.expert(slot) < 0 ? -1 : slot;
}

/// This is a row of a factor times value_at(column), in eight chains.
template <class ValueAt>
float dot_with_row(const ConstFactor& factor, int32_t expert, int64_t row, ValueAt value_at) {
  std::array<float, 8> accumulators{};
  visit_float(factor.dtype, [&]<class T>(T) {
    const T* values = static_cast<const T*>(factor.data) + place_in(factor, expert, row, 0);
    for (int64_t first = 0; first < factor.cols; first += accumulators.size()) {
      for (int64_t i = 0; i < std::ssize(accumulators) && first + i < factor.cols; ++i)
        accumulators[i] += static_cast<float>(widen(values[(first + i) * factor.col_stride])) *
                           value_at(first + i);
    }
  });
  return std::accumulate(accumulators.begin(), accumulators.end(), 0.0F);
}

/// This fills job.low.
void take_down_to_rank(const Cpu& device, const StreamJob& job) {
  const ConstFactor& a = job.linear.lora.a;
  visit_float(job.in.dtype, [&]<class T>(T) {
    for_each(device, job.num_slots() * a.rows, a.cols, [&](int64_t i) {
      const auto slot = static_cast<int32_t>(i / a.rows);
      if (job.expert(slot) < 0) return;
      const T* in = row_of<T>(job.in, slot / job.slots_per_row);
      job.low[i] = job.linear.lora.scale *
                   dot_with_row(a, job.expert(slot), i % a.rows,
                                [&](int64_t col) { return static_cast<float>(widen(in[col])); });
    });
  });
}

class TileMultiplier {
 public:
  TileMultiplier(const StreamJob& job, const Isa& isa)
      : job_(job), isa_(isa), kernels_(isa.rows(job.in.dtype)) {}

  void run(const SlotGroup& group, const GatedTile& tile) {
    const int width = lesser(tile.size, tile.width - tile.first);
    if (tile.layout == Activation::Layout::kHalves && tile.size != tile.width) {
      multiply(group, tile, 0, width);
      multiply(group, tile, tile.size, width);
    } else {
      multiply(group, tile, 0, job_.is_gated() ? 2 * width : width);
    }
    for (int member = 0; member < members(group); ++member) {
      for (int col = 0; col < width; ++col) {
        gate_[col] = accumulators_[member][tile.gate_place(col)];
        up_[col] = accumulators_[member][tile.up_place(col)];
      }
      if (job_.is_first) {
        isa_.kernels->activate(job_.activation, gate_.data(), up_.data(), width);
      } else {
        const auto [token, choice] = std::div(group.slots[member], static_cast<int>(job_.ids.cols));
        const auto weight = float_at<float>(job_.weights, token, choice);
        for (int col = 0; col < width; ++col) gate_[col] *= weight;
      }
      kernels_.from_floats(gate_.data(), address_of(job_.out, group.slots[member], tile.first),
                           width);
    }
  }

 private:
  using Row = std::array<float, kTransposedTileOutputs>;

  /// This fills `count` places of the tile, bias included.
  void multiply(const SlotGroup& group, const GatedTile& tile, int place, int count) {
    const int64_t output = tile.output(place);
    const int64_t offset = output * (job_.linear.transposed ? 1 : job_.linear.weight.stride);
    const bool is_packed = job_.linear.packed.is_present;
    simd::StreamArgs args{is_packed ? nullptr : address_of(job_.linear.of(group.expert), 0, offset),
                          job_.linear.weight.stride,
                          count,
                          job_.in.cols,
                          members(group),
                          {},
                          {}};
    for (int member = 0; member < members(group); ++member) {
      args.in[member] = address_of(job_.in, group.slots[member] / job_.slots_per_row);
      args.out[member] = &accumulators_[member][place];
    }
    if (is_packed) {
      multiply_packed(args, Dequantizer(isa_, job_.linear.packed, group.expert),
                      static_cast<int32_t>(output));
    } else {
      const simd::ProductKernels& products = isa_.products(job_.in.dtype);
      (job_.linear.transposed ? products.stream_transposed : products.stream)(args);
    }
    for (int member = 0; job_.has_lora() && member < members(group); ++member) {
      const float* low = job_.low + group.slots[member] * job_.linear.lora.a.rows;
      for (int i = 0; i < count; ++i) {
        args.out[member][i] += dot_with_row(job_.linear.lora.b, group.expert, output + i,
                                            [&](int64_t r) { return low[r]; });
      }
    }
    if (job_.linear.bias.data == nullptr) return;
    kernels_.to_floats(address_of(job_.linear.bias, group.expert, output), up_.data(), count);
    for (int member = 0; member < members(group); ++member) {
      for (int i = 0; i < count; ++i) args.out[member][i] += up_[i];
    }
  }

  void multiply_packed(const simd::StreamArgs& args, const Dequantizer& dequantizer,
                       int32_t first_output) const {
    const Packed& packed = job_.linear.packed;
    simd::StreamArgs quick = args;
    quick.size_k = dequantizer.streamed_cols();
    const simd::Widener inputs{kernels_.to_floats, static_cast<int>(size_of(job_.in.dtype))};
    isa_.packed_streams(job_.in.dtype)
        .of[static_cast<int>(packed.format)](dequantizer.args(), first_output, inputs, quick);
    add_other_columns(args, dequantizer, first_output);
  }

  /// This dequantises a few rows at a time into L1, and multiplies them there.
  void add_other_columns(const simd::StreamArgs& whole, const Dequantizer& dequantizer,
                         int32_t first_output) const {
    constexpr int kRows = 4;
    constexpr int kTileK = 512;
    alignas(64) float weights[kRows][kTileK];
    alignas(64) float inputs[kGroupSlots][kTileK];
    float accumulators[kGroupSlots][kRows];
    simd::StreamArgs part{weights, kTileK, 0, 0, whole.count, {}, {}};
    for (int32_t col = dequantizer.streamed_cols(); col < whole.size_k; col += kTileK) {
      part.size_k = lesser<int64_t>(whole.size_k - col, kTileK);
      for (int i = 0; i < whole.count; ++i) {
        kernels_.to_floats(static_cast<const char*>(whole.in[i]) + col * size_of(job_.in.dtype),
                           inputs[i], part.size_k);
        part.in[i] = inputs[i];
        part.out[i] = accumulators[i];
      }
      for (int first = 0; first < whole.outputs; first += kRows) {
        part.outputs = lesser(whole.outputs - first, kRows);
        for (int r = 0; r < part.outputs; ++r) {
          dequantizer.dequantize(first_output + first + r, col, static_cast<int>(part.size_k),
                                 DType::kFloat32, weights[r]);
        }
        isa_.products(DType::kFloat32).stream(part);
        for (int i = 0; i < whole.count; ++i) {
          for (int r = 0; r < part.outputs; ++r) whole.out[i][first + r] += accumulators[i][r];
        }
      }
    }
  }

  const StreamJob& job_;
  const Isa& isa_;
  const simd::RowKernels& kernels_;
  std::array<Row, kGroupSlots> accumulators_;
  Row gate_{};
  Row up_{};
};

int at_most_all(const StreamJob& job, int64_t outputs) {
  return static_cast<int>(std::min(outputs, job.linear.outputs()));
}

/// Each thread takes an equal run of columns, in tiles as wide as that allows. A tile's width
/// changes no sum.
void share_evenly(const Cpu& device, const StreamJob& job, std::span<const SlotGroup> groups) {
  constexpr int kUnit = 128;  // It counts outputs.
  const int64_t units = job.count_tiles(kUnit);
  const auto run = [&](int64_t first, int64_t end) {
    TileMultiplier multiplier(job, isa());
    while (first < end) {
      const int64_t own = first % units;
      const int64_t count =
          std::min<int64_t>({end - first, units - own, kTransposedTileOutputs / kUnit});
      GatedTile tile = job.tile(at_most_all(job, count * kUnit), 0);
      tile.first = job.tile(kUnit, own).first;
      multiplier.run(groups[first / units], tile);
      first += count;
    }
  };
  for_ranges(device, units * std::ssize(groups), kUnit * job.in.cols, run);
}

}  // namespace
}  // namespace cpu

void backend::stream(const Cpu& device, const StreamJob& job, Kernel kernel) {
  if (kernel != Kernel::kCpuStream) lacks_form(kernel);
  const cpu::Isa& isa = cpu::isa();
  if (job.is_first) cpu::list_groups(job);
  if (job.has_lora()) cpu::take_down_to_rank(device, job);
  const std::span groups(job.groups,
                         std::count_if(job.groups, job.groups + job.most_groups(),
                                       [](const SlotGroup& group) { return group.expert >= 0; }));
  const int outputs = job.linear.transposed ? cpu::at_most_all(job, cpu::kTransposedTileOutputs)
                                            : cpu::kTileOutputs;
  const int64_t tiles = job.count_tiles(outputs);
  if (job.linear.transposed && tiles * std::ssize(groups) < cpu::kFewTransposedTiles)
    return cpu::share_evenly(device, job, groups);
  cpu::for_claimed(device, tiles * std::ssize(groups), outputs * job.in.cols, [&] {
    return [&, multiplier = cpu::TileMultiplier(job, isa)](int64_t item) mutable {
      // One thread takes all of an expert's groups, so that the later ones find the tile in its
      // cache.
      const int64_t first = item / tiles;
      const int32_t expert = groups[first].expert;
      if (first > 0 && groups[first - 1].expert == expert) return;
      for (int64_t i = first; i < std::ssize(groups) && groups[i].expert == expert; ++i)
        multiplier.run(groups[i], job.tile(outputs, item % tiles));
    };
  });
}

}  // namespace tokenyard::detail
