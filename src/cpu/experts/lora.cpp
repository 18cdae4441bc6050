#include "core/backend.h"
#include "cpu/runtime/convert.h"
#include "cpu/runtime/parallel.h"

namespace tokenyard::detail {

void backend::copy_factor(const Cpu& device, const CopyFactorJob& job) {
  const ConstFactor& in = job.in;
  const Factor& out = job.out;
  visit_float(in.dtype, [&]<class In>(In) {
    visit_float(out.dtype, [&]<class Out>(Out) {
      cpu::for_each(device, job.num_experts * out.rows, out.cols, [&](int64_t line) {
        const int64_t expert = line / out.rows;
        const int64_t row = line % out.rows;
        for (int64_t col = 0; col < out.cols; ++col) {
          const In value = row < in.rows && col < in.cols
                               ? static_cast<const In*>(in.data)[place_in(
                                     in, expert, row, job.order.column(static_cast<int32_t>(col)))]
                               : In{};
          static_cast<Out*>(out.data)[place_in(out, expert, row, col)] =
              cpu::narrow<Out>(static_cast<Sum<Out>>(cpu::widen(value)));
        }
      });
    });
  });
}

}  // namespace tokenyard::detail
