// A Config names one instance of the portable GEMM, and derives its stages and loaders.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/choice/kernel.h"
#include "cuda/gemm/portable/accumulators.cuh"
#include "cuda/gemm/portable/stage.cuh"

namespace tokenyard::detail::cuda::portable {

/// The first two are the layouts of a weight. For a weight's gradient, the operand on either side
/// may be the gathered one, so that only a narrow result is stored transposed.
enum class Form : uint8_t { kWeightRows, kWeightColumns, kGathersLeft, kGathersRight };

enum class Operands : uint8_t { kAligned, kUnaligned, kTf32 };

// These two rings take 96 KB, which every card from Ampere on has.
using HalfShape = Shape<2, 4, 64, 64, 4, 1>;
/// Each warp has outputs of its own, so every code is dequantised once.
using PackedShape = Shape<1, 8, kRun, 64, 4, 1>;
static_assert(HalfShape::kColumns == kPortableColumns && PackedShape::kColumns == kPortableColumns);
/// Three blocks share a multiprocessor, to keep as many rows in flight as they can. It has only the
/// plain epilogues, and can store its result transposed.
using NarrowShape = Shape<4, 1, kNarrowColumns, 128, 3, 3>;
/// Every scheduler has a warp in each row of the tile, so a tile with few rows ends sooner.
using FloatShape = Shape<2, 4, 64, 64, 3, 1>;
/// This serves float64, whose accumulators take twice the registers, and unaligned operands.
using PlainShape = Shape<8, 1, 64, 128, 3, 1>;

/// A weight's rows are usually activated, and its columns differentiated. A transposed weight has
/// it the other way round, which takes kernels of its own: one with both epilogues would spill.
template <class Element, class BlockShape, Operands kOperands, Form kForm, bool kIsCrossed = false>
struct Config {
  using T = Element;
  using Shape = BlockShape;
  static constexpr bool kIsGradient = kForm == Form::kGathersLeft || kForm == Form::kGathersRight;
  static constexpr bool kActivates = (kForm == Form::kWeightRows) != kIsCrossed;
  static constexpr bool kScales = !kIsCrossed;
  static constexpr bool kIsPacked = std::is_same_v<Shape, PackedShape>;
  static constexpr bool kIsNarrow = std::is_same_v<Shape, NarrowShape>;
  static constexpr bool kAligned = kOperands != Operands::kUnaligned;
  static constexpr bool kTf32 = kOperands == Operands::kTf32;
  static constexpr int kTileK = Shape::kTileKBytes / sizeof(T);
  using A = Stage<T, kTileRows, kTileK, !kIsGradient>;
  using B = Stage<T, Shape::kColumns, kTileK, kForm == Form::kWeightRows>;
  using Sums = Accumulators<T, Shape,
                            B::kIsKMajor ? Lines::kShuffled
                            : kIsPacked  ? Lines::kByFours
                                         : Lines::kInOrder>;

  template <class Of, bool kGathers>
  using Loader = std::conditional_t<Of::kIsKMajor, KMajorLoader<T, Of, Shape::kThreads, kAligned>,
                                    MnMajorLoader<T, Of, Shape::kThreads, kAligned, kGathers>>;
  using LoadA = Loader<A, kForm == Form::kGathersLeft>;
  using LoadB = Loader<B, kForm == Form::kGathersRight>;

  /// This is the block's shared memory.
  struct Shared {
    char ring[Shape::kStages * Shape::kStageBytes];
    /// Each warp passes the scales of a packed weight round its lanes through two tables.
    uint4 scales[kIsPacked ? Shape::kWarps : 1][2][kWarp / 4];
    /// The epilogue needs these two facts of the tile's rows.
    Sum<T> weights[kTileRows];
    bool is_padding[kTileRows];
    uint32_t claim;
  };
  static_assert(sizeof(Shared) <= 99 << 10);

  __device__ static Shared& shared() { return *shared_memory<Shared>(); }
};

}  // namespace tokenyard::detail::cuda::portable
