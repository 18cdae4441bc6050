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

}  // namespace

Gemms::Gemms(Arena& arena, const Launcher& launcher, int64_t num_rows, int64_t num_experts,
             DType dtype, int64_t dequantized_values)
    : launch(launcher),
      tiles(arena, num_rows, num_experts, dtype),
      dequantized_(arena.matrix(dtype, 1, dequantized_values)),
      part_(tiles) {
  part_.num_tiles = arena.take<int32_t>(1);
  part_.tiles = arena.take<Segment>(dequantized_values > 0 ? tiles.most_tiles : 0);
}

Gemms::Gemms(Arena& arena, const LayerCall& call)
    : Gemms(arena, call.launch, call.batch.num_rows(), call.layer.num_experts, call.layer.dtype(),
            greater(call.choice.up.dequantized_experts * call.layer.up.packed.values(),
                    call.choice.down.dequantized_experts * call.layer.down.packed.values())) {}

void Gemms::schedule(const RowMap& row_map, const Plan& plan,
                     const std::optional<ConstMatrix>& weights, bool has_weight_gradients) const {
  const ScheduleJob job{row_map,
                        plan.offsets.data(),
                        weights.value_or(ConstMatrix()),
                        weights.has_value(),
                        dequantized_.dtype,
                        has_weight_gradients,
                        tiles};
  launch("schedule", [&](const auto& on) { backend::schedule(on, job); });
}

Kernel Gemms::launch_gemm(std::string_view name, GemmJob job) const {
  const Product product = choose_gemm(job, launch.machine);
  if (const KOrder order = order_for(job.linear, product.kernel); order != job.rows_order) {
    const bool gathers = !has_room_for_tokens(job);
    if (!gathers) job.spare.rows = job.rows.rows;
    const GemmJob pass{job.epilogue, tiles, job.rows, gathers, {}, job.spare, {}, order};
    launch("reorder", [&](const auto& on) { backend::gemm(on, pass, Kernel::kReorder); });
    job.rows = job.spare, job.rows_order = order, job.gathers = job.gathers && !gathers;
  }
  launch(name, [&](const auto& on) { backend::gemm(on, job, product.kernel); }, &product);
  return product.kernel;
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

Kernel Gemms::run(std::string_view name, GemmJob job, const Product& product, bool by_token) const {
  job.schedule = tiles;
  if (!by_token) job.schedule.tokens = tiles.own_rows;
  const bool is_for_weights = job.epilogue == Epilogue::kWeightGradient;
  if (job.width() == 0 || (is_for_weights ? job.rows.cols : tiles.num_rows) == 0) return {};
  // A product that reads no weight needs no kernel for its codes.
  if (job.size_k() == 0 && job.linear.packed.is_present)
    job.linear = job.linear.dequantized(job.rows.data);
  if (product.kernel == Kernel::kSm90Fp8Gemm && job.linear.packed.is_present) {
    launch_fp8_gemm(name, job, product);
    return product.kernel;
  }
  if (product.dequantized_experts == 0 || !job.linear.packed.is_present)
    return launch_gemm(name, job);

  const Packed& packed = job.linear.packed;
  const int64_t parts = ceil_div(tiles.num_experts, product.dequantized_experts);
  for (int64_t i = 0; i < parts; ++i) {
    const auto first = static_cast<int32_t>(tiles.num_experts * i / parts);
    const auto skip = [&](ConstMatrix& matrix, int64_t expert_stride) {
      if (matrix.data != nullptr) matrix.data = address_of(matrix, 0, first * expert_stride);
    };
    GemmJob part = job;
    part.schedule = part_;
    part.schedule.num_experts = static_cast<int32_t>(tiles.num_experts * (i + 1) / parts) - first;
    part.linear = job.linear.dequantized(dequantized_.data);
    skip(part.linear.bias, part.linear.bias.stride);
    skip(part.low_linear.weight, part.low_linear.expert_stride);
    const Matrix out(dequantized_.data, dequantized_.dtype,
                     int64_t{part.schedule.num_experts} * packed.rows, packed.cols);
    launch(has_fast_codes(job.linear)
               ? "dequantise some experts, as there are many rows"
               : "dequantise some experts, as no GEMM reads these codes in this dtype",
           [&](const auto& on) {
             backend::dequantize(on, {packed, out, first, tiles, part.schedule});
           });
    launch_gemm(name, part);
  }
  return product.kernel;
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
