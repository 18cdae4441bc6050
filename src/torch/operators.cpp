#include "operators.h"

#include <string>
#include <tuple>

#include "tokenyard/build_info.h"
#include "tokenyard/detail/cuda_status.h"

namespace tokenyard::binding {
namespace {

std::tuple<std::string, std::string, std::string, std::string> build_info_op() {
  const BuildInfo info = build_info();
  return {std::string(info.version), std::string(info.cuda_architectures),
          std::string(info.cpu_isa), std::string(info.gemm)};
}

std::tuple<int64_t, int64_t> cuda_versions_op() {
  const auto [runtime, driver] = detail::cuda_versions();
  return {runtime, driver};
}

}  // namespace

void define(torch::stable::detail::StableLibrary& library,
            std::initializer_list<Operator> operators) {
  using torch::stable::detail::StableLibrary;
  // One kernel serves all devices, so that a wrong one gets our own error.
  static StableLibrary kernels(StableLibrary::Kind::IMPL, "tokenyard", "CompositeExplicitAutograd",
                               __FILE__, __LINE__);
  for (const Operator& op : operators) {
    for (const std::string& name : {std::string(op.name), std::string(op.name) + ".bare"}) {
      library.def((name + op.signature).c_str());
      kernels.impl(name.c_str(), op.kernel);
    }
  }
}

STABLE_TORCH_LIBRARY_FRAGMENT(tokenyard, library) {
  define(library, {{"build_info", "() -> (str, str, str, str)", boxed<build_info_op>},
                   {"cuda_versions", "() -> (int, int)", boxed<cuda_versions_op>}});
}

}  // namespace tokenyard::binding
