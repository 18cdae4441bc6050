// This is the grouped GEMM for every GPU from Ampere on, every dtype and every stride.
//
// A block takes a tile. All its threads copy both operands, gathering as they go, into a ring of
// stages, and its warps multiply the oldest stage. Each accumulator goes through all of K in order.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/gemm/kernels.h"
#include "cuda/gemm/portable/epilogue.cuh"
#include "cuda/gemm/portable/packed_stage.cuh"
#include "cuda/runtime/launch.cuh"

namespace tokenyard::detail::cuda::portable {

/// The first two are the layouts of a weight. For a weight's gradient, the operand on either side
/// may be the gathered one, so that only a narrow result is stored transposed.
enum class Form : uint8_t { kWeightRows, kWeightColumns, kGathersLeft, kGathersRight };

template <class T, class Shape, Form kForm, bool kAligned, bool kUsesTf32>
struct Config {
  using Element = T;
  using Blocks = Shape;
  static constexpr bool kIsGradient = kForm == Form::kGathersLeft || kForm == Form::kGathersRight;
  static constexpr bool kTf32 = kUsesTf32;
  static constexpr int kTileK = Shape::kTileKBytes / sizeof(T);
  using A = Stage<T, kTileRows, kTileK, !kIsGradient>;
  using B = Stage<T, Shape::kColumns, kTileK, kForm == Form::kWeightRows>;
  using Warp = WarpTile<T, Shape, A, B>;

  template <class Of, bool kGathers>
  using Loader = std::conditional_t<Of::kIsKMajor, KMajorLoader<T, Of, Shape::kThreads, kAligned>,
                                    MnMajorLoader<T, Of, Shape::kThreads, kAligned, kGathers>>;
  using LoadA = Loader<A, kForm == Form::kGathersLeft>;
  using LoadB = Loader<B, kForm == Form::kGathersRight>;
  static constexpr bool kIsNarrow = Shape::kIsNarrow;
  static constexpr bool kTakesPacked = !kIsNarrow && sizeof(T) == 2;
};

/// This runs the pipeline over `steps` stages. Copies go on past the end, where they write zeros,
/// because a branch would keep them from mingling with the products.
template <class C, bool kAllLive, class LoadB>
__device__ __forceinline__ void multiply(typename C::Warp& warp_tile, typename C::LoadA& a,
                                         LoadB& b, int steps) {
  constexpr int kStages = C::Blocks::kStages;
  constexpr int kStageBytes = C::Blocks::kStageBytes;
  const auto next = [](int stage) {
    return stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  };
  int written = 0;
  // A stage's copies are cut into `parts`.
  const auto copy = [&](int part, int parts) {
    constexpr int kOfA = C::LoadA::Own::kCount;
    constexpr int kCopies = kOfA + LoadB::Own::kCount;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      i < kOfA ? a.copy(written, i) : b.copy(written + C::A::kBytes, i - kOfA);
    }
    if (part + 1 < parts) return;
    commit_copies();
    a.advance();
    b.advance();
    written = next(written);
  };
  const auto await_stage = [] {
    await_copies<kStages - 2>();
    __syncthreads();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) copy(0, 1);

  int stage = 0;
  if constexpr (sizeof(typename C::Element) == 2) {
    // Each k_block multiplies 16 of K, and loads the next one's fragments. So the barrier comes
    // before a stage's last k_block, which begins to refill that stage.
    constexpr int kKBlocks = C::kTileK / 16;
    constexpr int kSlices = C::Warp::kSlices;
    typename C::Warp::Fragments fragments[2];
    await_stage();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      warp_tile.load(fragments[0], stage, 0, slice);
      copy(slice, kKBlocks * kSlices);
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int k_block = 0; k_block < kKBlocks; ++k_block) {
        const int later = (k_block + 1) % kKBlocks;
        if (later == 0) {
          await_stage();
          stage = next(stage);
        }
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          warp_tile.load(fragments[later % 2], stage, later * 16, slice);
          warp_tile.template multiply<kAllLive>(fragments[k_block % 2], slice);
          copy(later * kSlices + slice, kKBlocks * kSlices);
        }
      }
    }
    commit_copies();
  } else {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage = next(stage)) {
      await_stage();
      copy(0, 1);
      if constexpr (C::kTf32) {
        warp_tile.multiply_tf32(stage);
      } else {
        warp_tile.multiply_plainly(stage);
      }
    }
  }
  await_copies<0>();
  __syncthreads();
}

/// This calls finish(epilogue, row) for each live subtile, which starts at that row of the tile.
template <class C, class Finish>
__device__ __forceinline__ void for_each_subtile(const GemmJob& job,
                                                 const typename C::Warp& warp_tile, Finish finish) {
  using T = typename C::Element;
  using Shape = typename C::Blocks;
  static_assert(sizeof(Subtile<T>) * Shape::kThreads / kWarp <=
                Shape::kStages * Shape::kStageBytes);
  Subtile<T>& subtile = shared_memory<Subtile<T>>()[Shape::warp()];
  const int lane = static_cast<int>(threadIdx.x % kWarp);
#pragma unroll 1
  for (int live = 0; live < lesser(warp_tile.live_subtiles, Shape::kSubtiles); ++live) {
#pragma unroll
    for (int s = 0; s < Shape::kSubtiles; ++s) {  // Registers have no run-time index.
      if (s != live) continue;
#pragma unroll
      for (int i = 0; i < 4 * kColumnBlocks; ++i)
        subtile[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
            warp_tile.accumulators[s][i / 4][i % 4];
    }
    __syncwarp();
    finish(SubtileEpilogue<T>(job, subtile), Shape::row(live));
    __syncwarp();
  }
}

template <class C>
__device__ __forceinline__ void multiply_rows(const GemmJob& job, const GemmTile& tile) {
  using T = typename C::Element;
  __shared__ RowFacts<T> facts;
  facts.load(job, tile, C::Blocks::kColumns);
  const auto outputs = [&](int line) { return outputs_of_line(job, tile, line); };
  typename C::Warp warp_tile(tile.end - tile.begin);
#pragma unroll 1
  for (int stretch = 0; stretch < (job.low_size_k() > 0 ? 2 : 1); ++stretch) {
    const bool is_low = stretch == 1;
    const Linear& linear = is_low ? job.low_linear : job.linear;
    const int32_t size_k = is_low ? job.low_size_k() : job.size_k();
    const int steps = (size_k + C::kTileK - 1) / C::kTileK;
    typename C::LoadA a(is_low ? job.low_rows : job.rows, size_k, [&](int line) {
      const int32_t row = tile.begin + line;
      return row >= tile.end ? -1 : is_low ? row : job.source(row);
    });
    if (linear.packed.is_present) {
      if constexpr (C::kTakesPacked) {
        RunLoader<T, typename C::B, C::Blocks::kThreads> b(job.linear.packed, tile.expert, outputs);
        multiply<C, false>(warp_tile, a, b, steps);
      }
      continue;
    }
    auto b = [&] {
      using Loader = typename C::LoadB;
      if constexpr (C::B::kIsKMajor) {
        return Loader(linear.of(tile.expert), size_k,
                      [&](int line) { return outputs(line).count > 0 ? outputs(line).first : -1; });
      } else {
        return Loader(linear.of(tile.expert), 0, size_k, nullptr, outputs);
      }
    }();
    if (sizeof(T) == 2 && !C::kIsNarrow && tile.end - tile.begin > kTileRows - kSubtileRows) {
      multiply<C, true>(warp_tile, a, b, steps);
    } else {
      multiply<C, false>(warp_tile, a, b, steps);
    }
  }
  for_each_subtile<C>(job, warp_tile, [&](const SubtileEpilogue<T>& epilogue, int row) {
    epilogue.template finish<C::kIsNarrow>(tile, facts, row, C::Blocks::column());
  });
}

template <class C>
__device__ __forceinline__ void multiply_along_rows(const GemmJob& job, const GemmTile& tile) {
  using T = typename C::Element;
  const auto columns = [](const ConstMatrix& matrix, int64_t first) {
    return [first, count = matrix.cols - first](int line) {
      return ColumnRun{first + line, count - line};
    };
  };
  const int32_t* tokens = job.schedule.tokens;
  typename C::LoadA a(job.rows, tile.begin, tile.end, tokens, columns(job.rows, tile.row));
  typename C::LoadB b(job.right, tile.begin, tile.end, tokens, columns(job.right, tile.col));
  const auto rows = static_cast<int>(lesser<int64_t>(job.rows.cols - tile.row, kTileRows));
  typename C::Warp warp_tile(rows);
  multiply<C, true>(warp_tile, a, b, (tile.end - tile.begin + C::kTileK - 1) / C::kTileK);
  for_each_subtile<C>(job, warp_tile, [&](const SubtileEpilogue<T>& epilogue, int row) {
    const Matrix out = job.out_of(tile.expert);
    const int32_t col = tile.col + C::Blocks::column();
    const int count = lesser(rows - row, kSubtileRows);
    if (C::kIsNarrow && job.transposes_out) {
      epilogue.store_transposed(out, tile.row + row, col, count);
    } else {
      epilogue.store(out, tile.row + row, col, count);
    }
  });
}

template <class C>
__global__ void __launch_bounds__(C::Blocks::kThreads, C::Blocks::kBlocksPerSm)
    gemm_kernel(const __grid_constant__ GemmJob job, TileOrder order) {
  await_inputs();
  if (blockIdx.x >= order.count(job.schedule)) return;
  const GemmTile tile = order.tile(job.schedule, blockIdx.x);
  if constexpr (C::kIsGradient) {
    multiply_along_rows<C>(job, tile);
  } else {
    multiply_rows<C>(job, tile);
  }
}

template <class T, class Shape, bool kAligned, bool kUsesTf32 = false>
void launch_gemm(const Cuda& device, GemmJob job) {
  const bool swaps = !Shape::kIsNarrow && job.transposes_out;
  if (swaps) std::swap(job.rows, job.right);
  const TileOrder order(job, Shape::kColumns);
  Block block(Shape::kThreads, Shape::kStages * Shape::kStageBytes);
  block.prefers_shared = true;
  const auto run = [&]<Form kForm>() {
    launch<gemm_kernel<Config<T, Shape, kForm, kAligned, kUsesTf32>>>(
        device, order.most(job.schedule), block, job, order);
  };
  if (swaps) {
    if constexpr (!Shape::kIsNarrow) run.template operator()<Form::kGathersRight>();
  } else if (job.epilogue == Epilogue::kWeightGradient) {
    run.template operator()<Form::kGathersLeft>();
  } else if (job.linear.transposed) {
    run.template operator()<Form::kWeightColumns>();
  } else {
    run.template operator()<Form::kWeightRows>();
  }
}

/// Two blocks share a multiprocessor, so that one multiplies while the other starts or finishes.
/// Wider tiles and deeper steps were no faster on an H100.
using HalfShape = Shape<2, 2, 64, 4, 2>;
/// Three blocks share a multiprocessor, to keep as many rows in flight as they can.
using NarrowShape = Shape<4, 1, 128, 3, 3, true>;
/// Every scheduler has a warp in each row of the tile, so a tile with few rows ends sooner.
using FloatShape = Shape<2, 4, 64, 3, 1>;
/// This serves float64, whose accumulators take twice the registers, and unaligned operands.
using PlainShape = Shape<8, 1, 128, 3, 1>;

static_assert(NarrowShape::kColumns == kNarrowColumns);

}  // namespace tokenyard::detail::cuda::portable

template <class T>
void tokenyard::detail::cuda::portable_gemm(const Cuda& device, const GemmJob& job, Kernel kernel) {
  using namespace portable;
  const Linear& linear = job.linear;
  if (linear.packed.is_present && (sizeof(T) != 2 || !linear.packed.is_regular)) lacks_form(kernel);
  if (kernel == Kernel::kUnalignedGemm) return launch_gemm<T, PlainShape, false>(device, job);
  if constexpr (sizeof(T) == 2) {
    if (kernel == Kernel::kPortableGemm) return launch_gemm<T, HalfShape, true>(device, job);
    if (kernel == Kernel::kNarrowGemm && !linear.packed.is_present)
      return launch_gemm<T, NarrowShape, true>(device, job);
  } else if constexpr (sizeof(T) == 4) {
    if (kernel == Kernel::kPortableGemm) {
      return linear.allows_tf32 ? launch_gemm<T, FloatShape, true, true>(device, job)
                                : launch_gemm<T, FloatShape, true>(device, job);
    }
  }
  lacks_form(kernel);
}
