#include "tokenyard/fp8.h"

#include "core/backend.h"
#include "core/check.h"

namespace tokenyard {

void dispatch_fp8(const Device& device, ConstMatrix x, const Plan& plan, Matrix rows, Matrix scales,
                  const Fp8Options& options) {
  constexpr detail::Check check("dispatch_fp8");
  if (options.block != 32 && options.block != 128)
    check.fail("block is ", options.block, ", but must be 32 or 128");
  const detail::Routes routes = check.routes(plan);
  check.floats("x", x);
  check.shape("x", x, plan.num_tokens, x.cols, "one row per token of the plan");
  check.output("rows", rows);
  check.dtype("rows", rows, DType::kByte);
  check.shape("rows", rows, routes.num_rows, x.cols, "with the input's width");
  check.output("scales", scales);
  check.dtype("scales", scales, DType::kFloat32);
  check.shape("scales", scales, detail::ceil_div(x.cols, options.block), routes.num_rows,
              "blocks by rows");
  check.apart("rows", rows, "x", x);
  check.apart("scales", scales, "x", x);
  check.apart("scales", scales, "rows", rows);
  if (rows.rows * rows.cols == 0) return;
  const detail::SpreadFp8Job job{
      x, routes, rows, scales, static_cast<int32_t>(options.block), options.power_of_two};
  std::visit([&](const auto& on) { detail::backend::spread_fp8(on, job); }, device);
}

}  // namespace tokenyard
