#include "core/gemm/choice.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

#include "core/gemm/stream_job.h"
#include "cuda/gemm/tile_order.h"

namespace tokenyard::detail {
namespace {

constexpr DeviceInfo kAmpere{80, 108, 163 << 10, false};
constexpr DeviceInfo kHopper{90, 132, 227 << 10, true};
constexpr DeviceInfo kBlackwell{100, 148, 227 << 10, false};
constexpr DeviceInfo kConsumerBlackwell{120, 170, 99 << 10, false};
constexpr auto kAuto = GemmOverride::kAuto;

GemmJob down_job(DType dtype, int64_t rows, int64_t width, int64_t hidden) {
  alignas(16) static char memory[16];
  Arena arena;
  return {.epilogue = Epilogue::kLinear,
          .schedule = {arena, rows, 4, dtype},
          .rows = {memory, dtype, rows, width},
          .linear = {{memory, dtype, hidden, width}, hidden * width, false, {}},
          .out = {memory, dtype, rows, hidden}};
}

TEST(Choice, HopperTakesItsOwnKernelForAligned16BitJobsOfAnyLength) {
  for (const int64_t rows : {1, 1 << 20}) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      const GemmJob job = down_job(dtype, rows, 72, 2880);
      EXPECT_EQ(choose_kernel(job, kHopper, kAuto), GemmKernel::kSm90);
      EXPECT_EQ(choose_kernel(job, kHopper, GemmOverride::kPortable), GemmKernel::kPortable);
      EXPECT_EQ(choose_kernel(job, kAmpere, kAuto), GemmKernel::kPortable);
    }
  }
  GemmJob repeated = down_job(DType::kFloat16, 9, 64, 64);
  repeated.linear.expert_stride = 0;
  for (const GemmJob& job :
       {down_job(DType::kFloat32, 9, 64, 64), repeated, down_job(DType::kFloat16, 9, 68, 64),
        down_job(DType::kFloat16, 9, 64, 68)})
    EXPECT_EQ(choose_kernel(job, kHopper, kAuto), GemmKernel::kPortable);
}

TEST(Choice, OnlyDataCentreBlackwellTakesPyTorchsGemmAndOnlyWhereThatIsOneLaunch) {
  const LayerShape usual{DType::kBFloat16, 128, 2048, 768};
  EXPECT_TRUE(choose_path(usual, kBlackwell, kAuto).uses_torch);
  EXPECT_FALSE(choose_path(usual, kBlackwell, GemmOverride::kPortable).uses_torch);
  for (const DeviceInfo& gpu : {kAmpere, kHopper, kConsumerBlackwell}) {
    EXPECT_FALSE(choose_path(usual, gpu, kAuto).uses_torch);
    EXPECT_TRUE(choose_path(usual, gpu, GemmOverride::kTorch).uses_torch);
  }
  for (const LayerShape& shape : std::vector<LayerShape>{{DType::kFloat16, 128, 2048, 768},
                                                         {DType::kBFloat16, 1024, 2048, 768},
                                                         {DType::kBFloat16, 128, 2049, 768}})
    EXPECT_FALSE(choose_path(shape, kBlackwell, kAuto).uses_torch);
}

TEST(Choice, AmxEndsStreamingSoonerOnlyInTheDtypeThatItMultiplies) {
  const auto limit = [](DType dtype, bool has_amx) {
    return choose_path({dtype, 64, 2048, 768}, std::nullopt, kAuto, has_amx).most_streamed_slots;
  };
  EXPECT_LT(limit(DType::kBFloat16, true), limit(DType::kBFloat16, false));
  EXPECT_EQ(limit(DType::kFloat16, true), limit(DType::kFloat16, false));
}

TEST(Choice, OneTokenIsStreamedExceptInFloat64) {
  for (const auto& gpu :
       {std::optional(kHopper), std::optional(kAmpere), std::optional<DeviceInfo>()}) {
    EXPECT_GE(choose_path({DType::kFloat16, 8, 4096, 14336}, gpu, kAuto).most_streamed_slots, 2);
    EXPECT_LE(choose_path({DType::kFloat32, 65536, 64, 64}, gpu, kAuto).most_streamed_slots, 8192);
    EXPECT_EQ(choose_path({DType::kFloat64, 8, 64, 64}, gpu, kAuto).most_streamed_slots, -1);
  }
}

Linear packed_linear(int32_t outputs, int32_t inputs) {
  alignas(16) static char memory[16];
  return {.weight = {nullptr, DType::kBFloat16, outputs, inputs},
          .bias = {},
          .packed = {.is_present = true,
                     .is_regular = true,
                     .rows = outputs,
                     .cols = inputs,
                     .codes = {memory, DType::kByte, outputs, inputs},
                     .expert_stride = int64_t{outputs} * inputs,
                     .scales = {}}};
}

TEST(Choice, AGpuUnpacksAtMostAnEighthOfTheWeightsAndOnlyForManyRows) {
  const Linear up = packed_linear(1536, 2048);
  const Linear down = packed_linear(2048, 768);
  EXPECT_EQ(unpacked_values(Cuda{}, 1 << 20, 128, up, down), 16 * 3 * 768 * 2048);
  EXPECT_EQ(unpacked_values(Cuda{}, 1 << 14, 128, up, down), 0);
  EXPECT_EQ(unpacked_values(Cpu{}, 1 << 20, 128, up, down), 0);
}

TEST(Choice, GroupsFormTeamsOnlyOnAGpuWithManySlotsAndPackedWeights) {
  const Linear packed = packed_linear(64, 64);
  const Linear dense = down_job(DType::kBFloat16, 1, 64, 64).linear;
  EXPECT_EQ(choose_team({128, 8, packed, packed}, kAmpere, kAuto), kTeamGroups);
  EXPECT_EQ(choose_team({16, 8, packed, packed}, kAmpere, kAuto), 1);
  EXPECT_EQ(choose_team({128, 8, packed, packed}, std::nullopt, kAuto), 1);
  EXPECT_EQ(choose_team({128, 8, packed, dense}, kHopper, kAuto), 1);
}

TEST(Choice, TeamsAreWideOnlyOnHopperWithoutLoRA) {
  const TeamShape usual{2048, 128, packed_linear(1536, 2048), packed_linear(2048, 768)};
  TeamShape adapted = usual;
  adapted.has_lora = true;
  EXPECT_EQ(choose_team(usual, kHopper, kAuto), kWideTeamGroups);
  EXPECT_EQ(choose_team(usual, kHopper, GemmOverride::kPortable), kTeamGroups);
  EXPECT_EQ(choose_team(usual, kBlackwell, kAuto), kTeamGroups);
  EXPECT_EQ(choose_team(adapted, kHopper, kAuto), kTeamGroups);
}

TEST(Choice, WideTeamsThatCannotFillTheGpuOnlyReplaceGemms) {
  const auto team = [](int64_t slots_per_expert, int32_t num_experts) {
    return choose_team({slots_per_expert * num_experts, num_experts, packed_linear(1536, 2048),
                        packed_linear(2048, 768)},
                       kHopper, kAuto);
  };
  EXPECT_EQ(team(2, 128), kWideTeamGroups);
  EXPECT_EQ(team(2, 4), 1);
  EXPECT_EQ(team(40, 4), kWideTeamGroups);
}

TEST(TileOrder, CoversEveryTileOnceAndPairsMostOfThem) {
  std::vector<Segment> tiles;
  int32_t begin = 0;
  for (const int32_t rows : {100, 256, 45 * 128 - 3, 700, 21 * 128}) {
    const Segment segment{begin, begin, begin + rows, static_cast<int32_t>(tiles.size())};
    tiles.insert(tiles.end(), segment.tiles(), segment);
    begin += rows;
  }
  GemmJob job = down_job(DType::kFloat16, begin, 64, 3 * 256 - 8);
  auto num_tiles = static_cast<int32_t>(tiles.size());
  job.schedule.num_tiles = &num_tiles;
  job.schedule.tiles = tiles.data();
  const TileOrder order(job, 256, true);
  std::set<std::tuple<int32_t, int32_t>> seen;
  int64_t rows = 0;
  int64_t lone = 0;
  for (uint32_t i = 0; i < order.count(job.schedule); ++i) {
    const GemmTile tile = order.tile(job.schedule, i);
    const GemmTile before = order.tile(job.schedule, i & ~1U);
    EXPECT_TRUE(tile.begin >= tile.expert && tile.begin < tile.end && tile.col < 768);
    seen.emplace(tile.begin, tile.col);
    rows += tile.end - tile.begin;
    lone += tile.expert != before.expert || tile.col != before.col ? 1 : 0;
  }
  EXPECT_EQ(seen.size(), 3 * tiles.size());
  EXPECT_EQ(rows, 3 * begin);
  EXPECT_LE(lone, 8);
}

}  // namespace
}  // namespace tokenyard::detail
