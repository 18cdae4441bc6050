// This takes the place of the CUDA back end in a CPU-only build.
#include <stdexcept>

#include "core/backend.h"
#include "core/device_info.h"
#include "tokenyard/detail/cuda_status.h"

namespace tokenyard::detail {
namespace {

[[noreturn]] void refuse() {
  throw std::invalid_argument(
      "tokenyard was built without CUDA, but was given CUDA data. Put nvcc on the PATH and build "
      "again with TOKENYARD_CUDA=ON, or move the data to the CPU.");
}

}  // namespace

DeviceInfo device_info() { refuse(); }
CudaVersions cuda_versions() { return {}; }
void check_cuda_is_usable() { refuse(); }

size_t backend::plan_bytes(const Cuda&, int32_t, int32_t) { refuse(); }
void backend::plan(const Cuda&, const PlanJob&, Arena) { refuse(); }
size_t backend::mask_plan_bytes(const Cuda&, int32_t, int32_t) { refuse(); }
void backend::mask_plan(const Cuda&, const PlanJob&, Arena) { refuse(); }
size_t backend::keep_bytes(const Cuda&, int32_t) { refuse(); }
void backend::keep_best(const Cuda&, const KeepJob&, Arena) { refuse(); }
void backend::route(const Cuda&, const RouteJob&) { refuse(); }
void backend::route_backward(const Cuda&, const RouteBackwardJob&) { refuse(); }
void backend::router_losses(const Cuda&, const RouterLossesJob&) { refuse(); }
void backend::router_losses_backward(const Cuda&, const RouterLossesBackwardJob&) { refuse(); }
void backend::spread(const Cuda&, const SpreadJob&) { refuse(); }
void backend::spread_fp8(const Cuda&, const SpreadFp8Job&) { refuse(); }
void backend::reduce(const Cuda&, const ReduceJob&, const RowMap&) { refuse(); }
size_t backend::scatter_bytes(const Cuda&, int32_t, int32_t) { refuse(); }
void backend::scatter(const Cuda&, const ReduceJob&, const IdSequence&, Arena) { refuse(); }
void backend::activate(const Cuda&, const ActivateJob&) { refuse(); }
void backend::activate_backward(const Cuda&, const ActivateJob&) { refuse(); }
void backend::zero_empty_experts(const Cuda&, const int32_t*, const Matrix&) { refuse(); }
void backend::schedule(const Cuda&, const ScheduleJob&) { refuse(); }
void backend::gemm(const Cuda&, const GemmJob&, Kernel) { refuse(); }
void backend::segment_sums(const Cuda&, const SegmentSumsJob&) { refuse(); }
void backend::routing_gradient(const Cuda&, const RoutingGradientJob&) { refuse(); }
void backend::copy_factor(const Cuda&, const CopyFactorJob&) { refuse(); }
void backend::zero_padding(const Cuda&, const RowMap&, const Matrix&) { refuse(); }
void backend::stream(const Cuda&, const StreamJob&, Kernel) { refuse(); }
void backend::quantize(const Cuda&, const QuantizeJob&) { refuse(); }
void backend::dequantize(const Cuda&, const DequantizeJob&) { refuse(); }
void backend::pad(const Cuda&, const PadJob&) { refuse(); }
std::unique_ptr<Link> backend::open_link(const Cuda&) { refuse(); }
void backend::place(const Cuda&, const PlaceJob&) { refuse(); }
void backend::fetch(const Cuda&, const FetchJob&) { refuse(); }
size_t backend::cumsum_bytes(const Cuda&, int64_t, int64_t) { refuse(); }
void backend::cumsum(const Cuda&, const CumsumJob&, Arena) { refuse(); }
void backend::plan_from_destinations(const Cuda&, const DestinationsJob&) { refuse(); }
void backend::plan_from_chunks(const Cuda&, const ChunksJob&) { refuse(); }
void backend::pick_scores(const Cuda&, const ScoresJob&) { refuse(); }
void backend::place_scores(const Cuda&, const ScoresJob&) { refuse(); }

}  // namespace tokenyard::detail
