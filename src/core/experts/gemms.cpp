#include "core/experts/gemms.h"

namespace tokenyard::detail {
namespace {

/// Each token is reordered or rounded once, unless a plan has fewer rows than tokens.
bool has_room_for_tokens(const GemmJob& job) {
  return job.rows.rows > 0 && job.rows.rows <= job.spare.rows;
}

/// An adjoint has a weight's rows along K, so their scales go into each expert's own rows.
bool folds_scales(const Linear& linear) {
  return linear.transposed && !has_block_scales(linear.packed);
}

Gemms::Room room_for(const LayerCall& call) {
  const auto& [launch, layer, batch, choice] = call;
  const auto padded = [&](int64_t rows, int64_t cols) {
    return Gemms::padded_values(rows, cols, layer.dtype(), launch.machine);
  };
  return {greater(choice.up.staged_experts * staged_values(layer.up, launch.machine),
                  choice.down.staged_experts * staged_values(layer.down, launch.machine)),
          padded(batch.num_rows(), layer.hidden()) +
              greater(padded(batch.num_rows(), layer.width()),
                      padded(batch.num_rows(), layer.up.outputs()))};
}

}  // namespace

int64_t Gemms::padded_values(int64_t rows, int64_t cols, DType dtype, const Machine& machine) {
  const int64_t padded = padded_cols(cols, dtype, machine);
  return padded > cols ? rows * padded : 0;
}

Gemms::Gemms(Arena& arena, const Launcher& launcher, int64_t num_rows, int64_t num_experts,
             DType dtype, Room room)
    : launch(launcher),
      tiles(arena, num_rows, num_experts, dtype),
      staged_(arena.matrix(dtype, 1, room.staged)),
      padded_(arena.matrix(dtype, 1, room.padded)),
      part_(tiles) {
  part_.num_tiles = arena.take<int32_t>(1);
  part_.tiles = arena.take<Segment>(room.staged > 0 ? tiles.most_tiles : 0);
}

Gemms::Gemms(Arena& arena, const LayerCall& call)
    : Gemms(arena, call.launch, call.batch.num_rows(), call.layer.num_experts, call.layer.dtype(),
            room_for(call)) {}

void Gemms::schedule(const RowMap& row_map, const Plan& plan,
                     const std::optional<ConstMatrix>& weights, bool has_weight_gradients) const {
  const ScheduleJob job{row_map,
                        plan.offsets.data(),
                        weights.value_or(ConstMatrix()),
                        weights.has_value(),
                        staged_.dtype,
                        has_weight_gradients,
                        tiles};
  launch("schedule", [&](const auto& on) { backend::schedule(on, job); });
}

void Gemms::launch_gemm(std::string_view name, GemmJob job, Padding padding) const {
  const Product product = choose_gemm(job, launch.machine, padding);
  if (const KOrder order = order_for(job.linear, product.kernel); order != job.rows_order) {
    const bool gathers = !has_room_for_tokens(job);
    if (!gathers) job.spare.rows = job.rows.rows;
    const GemmJob pass{job.epilogue, tiles, job.rows, gathers, {}, job.spare, {}, order};
    launch("reorder", [&](const auto& on) { backend::gemm(on, pass, Kernel::kReorder); });
    job.rows = job.spare, job.rows_order = order, job.gathers = job.gathers && !gathers;
  }
  launch(name, [&](const auto& on) { backend::gemm(on, job, product.kernel); }, &product);
}

void Gemms::round_rows(std::string_view name, GemmJob job) const {
  job.schedule = tiles;
  if (!folds_scales(job.linear)) job.linear = {};
  if (tiles.num_rows > 0)
    launch(name, [&](const auto& on) { backend::gemm(on, job, Kernel::kRound); });
}

void Gemms::launch_fp8_gemm(std::string_view name, GemmJob job, const Product& product) const {
  if (!job.rounded_rows.is_present()) {
    const bool gathers = job.gathers && (folds_scales(job.linear) || !has_room_for_tokens(job));
    job.rounded_rows =
        RoundedRows::in(job.spare, gathers ? job.spare.rows : job.rows.rows, job.rows.cols);
    round_rows("round to FP8", {.epilogue = Epilogue::kLinear,
                                .rows = job.rows,
                                .gathers = gathers,
                                .linear = job.linear,
                                .rounded_out = job.rounded_rows});
    job.gathers = job.gathers && !gathers;
  }
  launch(name, [&](const auto& on) { backend::gemm(on, job, product.kernel); }, &product);
}

Padding Gemms::pad_operands(GemmJob& job) const {
  int64_t used = 0;
  const auto pad = [&](ConstMatrix& operand, bool gathers) {
    const int64_t rows = gathers ? tiles.num_rows : operand.rows;
    const int64_t values = padded_values(rows, operand.cols, operand.dtype, launch.machine);
    if (values == 0 || used + values > padded_.cols) return false;
    const Matrix out(address_of(padded_, 0, used), padded_.dtype, rows, operand.cols,
                     values / rows);
    PadJob pass{.from = {operand}, .out = out, .gathers = gathers};
    pass.experts.whole.tokens = tiles.tokens, pass.experts.whole.own_rows = tiles.own_rows;
    launch("pad the rows, as they are no multiple of 16 bytes",
           [&](const auto&) { backend::pad(std::get<Cuda>(launch.device), pass); });
    operand = out, used += values;
    if (gathers) job.schedule.tokens = tiles.own_rows;
    return true;
  };
  // Scratch has room for the plan's rows, and a capacity may leave fewer of those than tokens.
  return {pad(job.rows, job.gathers && job.rows.rows > tiles.num_rows), pad(job.right, false)};
}

GemmJob Gemms::stage(const GemmJob& job, int32_t first, int32_t end) const {
  const Linear& from = job.linear;
  const int64_t values = staged_values(from, launch.machine);
  const ConstMatrix one(staged_.data, staged_.dtype, from.weight.rows, from.weight.cols,
                        values / from.weight.rows);
  const Matrix out(staged_.data, one.dtype, (end - first) * one.rows, one.cols, one.stride);
  const auto skip = [&](ConstMatrix& matrix, int64_t expert_stride) {
    if (matrix.data != nullptr) matrix.data = address_of(matrix, 0, first * expert_stride);
  };
  GemmJob part = job;
  part.schedule = part_;
  part.schedule.tokens = job.schedule.tokens;
  part.schedule.num_experts = end - first;
  part.linear = {one, values, from.transposed, from.bias, {}, from.allows_tf32};
  skip(part.linear.bias, part.linear.bias.stride);
  skip(part.low_linear.weight, part.low_linear.expert_stride);
  const StagedExperts experts{first, tiles, part.schedule};
  if (from.packed.is_present) {
    launch(has_fast_codes(from)
               ? "dequantise some experts, as there are many rows"
               : "dequantise some experts, as no GEMM reads these codes in this dtype",
           [&](const auto& on) { backend::dequantize(on, {from.packed, out, experts, true}); });
  } else {
    launch("pad some experts, as their rows are no multiple of 16 bytes",
           [&](const auto&) { backend::pad(std::get<Cuda>(launch.device), {from, out, experts}); });
  }
  return part;
}

void Gemms::run(std::string_view name, GemmJob job, const Product& product, bool by_token) const {
  job.schedule = tiles;
  if (!by_token) job.schedule.tokens = tiles.own_rows;
  const bool is_for_weights = job.epilogue == Epilogue::kWeightGradient;
  if (job.width() == 0 || (is_for_weights ? job.rows.cols : tiles.num_rows) == 0) return;
  // A product that reads no weight needs no kernel for its codes.
  if (job.size_k() == 0 && job.linear.packed.is_present)
    job.linear = job.linear.dequantized(job.rows.data);
  if (product.kernel == Kernel::kSm90Fp8Gemm && job.linear.packed.is_present)
    return launch_fp8_gemm(name, job, product);
  Padding padding = pad_operands(job);
  padding.weight = product.staged_experts > 0 && job.size_k() > 0;
  if (!padding.weight) return launch_gemm(name, job, padding);
  const int64_t parts = ceil_div(tiles.num_experts, product.staged_experts);
  const auto first = [&](int64_t part) {
    return static_cast<int32_t>(tiles.num_experts * part / parts);
  };
  for (int64_t i = 0; i < parts; ++i)
    launch_gemm(name, stage(job, first(i), first(i + 1)), padding);
}

void Gemms::weight_gradient(const Linear& linear, const LinearGradients& out,
                            const ConstMatrix& gathered, bool gathers_inputs,
                            const ConstMatrix& other) const {
  if (!out.weight) return;
  run("weight's gradient", {.epilogue = Epilogue::kWeightGradient,
                            .rows = gathered,
                            .gathers = true,
                            .linear = {.allows_tf32 = linear.allows_tf32},
                            .out = *out.weight,
                            .right = other,
                            .out_stride = out.expert_stride,
                            .transposes_out = gathers_inputs != linear.transposed});
}

void Gemms::bias_gradient(const LinearGradients& out, const Operand& grad, bool is_weighted,
                          const Matrix& sums) const {
  if (!out.bias || grad.rows.cols == 0) return;
  const SegmentSumsJob job{tiles, grad.rows, grad.gathers, is_weighted, sums, *out.bias};
  launch("bias's gradient", [&](const auto& on) { backend::segment_sums(on, job); });
}

}  // namespace tokenyard::detail
