#include "tokenyard/fp8.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {

void dispatch_fp8(const Device& device, ConstMatrix x, const Plan& plan, Matrix rows, Matrix scales,
                  const Fp8Options& options) {
  constexpr detail::Check check("dispatch_fp8");
  if (options.block != 32 && options.block != 128)
    check.fail("block is ", options.block, ", but must be 32 or 128");
  const detail::RowMap row_map = check.row_map(plan);
  check.floats("x", x, plan.num_tokens, x.cols, "one row per token of the plan");
  check.result("rows", rows, DType::kByte, row_map.num_rows, x.cols, "with the input's width");
  check.result("scales", scales, DType::kFloat32, detail::ceil_div(x.cols, options.block),
               row_map.num_rows, "blocks by rows");
  check.apart("rows", rows, "x", x);
  check.apart("scales", scales, "x", x);
  check.apart("scales", scales, "rows", rows);
  if (rows.rows * rows.cols == 0) return;
  const detail::SpreadFp8Job job{
      x, row_map, rows, scales, static_cast<int32_t>(options.block), options.power_of_two};
  std::visit([&](const auto& on) { detail::backend::spread_fp8(on, job); }, device);
}

}  // namespace tokenyard
