#include "core/choice/choice.h"

#include <gtest/gtest.h>

namespace tokenyard::detail {
namespace {

constexpr Machine kCpu{};
constexpr Machine kAmx{.gpu = std::nullopt, .has_amx = true};
constexpr Machine kAmpere{DeviceInfo{80, 108, 163 << 10, false}};
constexpr Machine kHopper{DeviceInfo{90, 132, 227 << 10, true}};
constexpr Machine kPortableHopper{kHopper.gpu, GemmOverride::kPortable};
constexpr DType kBf16 = DType::kBFloat16;
alignas(16) char memory[32];

Linear dense(int64_t outputs, int64_t inputs, DType dtype = kBf16) {
  return {{memory, dtype, outputs, inputs}, outputs * inputs};
}

Linear packed(int32_t outputs, int32_t inputs, DType dtype = kBf16) {
  return {.weight = {nullptr, dtype, outputs, inputs},
          .packed = {.is_present = true,
                     .codes_per_byte = 2,
                     .is_regular = inputs % kRun == 0,
                     .rows = outputs,
                     .cols = inputs,
                     .codes = {memory, DType::kByte, outputs, inputs / 2},
                     .expert_stride = int64_t{outputs} * inputs / 2,
                     .scales = {}}};
}

Layer dense_layer(DType dtype = kBf16, int32_t experts = 128) {
  return {dense(1536, 2048, dtype), dense(2048, 768, dtype), experts};
}

Layer packed_layer(int32_t experts = 128) {
  return {packed(1536, 2048), packed(2048, 768), experts};
}

Choice for_slots(const Layer& layer, int64_t slots, const Machine& machine) {
  return choose(layer, {{memory, layer.dtype(), slots, layer.hidden()}, 1, true}, machine);
}

GemmJob linear_job(const Linear& linear, int64_t rows = 9) {
  Arena arena;
  const DType dtype = linear.weight.dtype;
  return {.epilogue = Epilogue::kLinear,
          .schedule = {arena, rows, 4, dtype},
          .rows = {memory, dtype, rows, linear.inputs()},
          .linear = linear,
          .out = {memory, dtype, rows, linear.outputs()}};
}

void expect_switch(const Layer& layer, const Machine& machine, int64_t slots, Kernel up_to,
                   Kernel beyond) {
  SCOPED_TRACE(slots);
  EXPECT_EQ(for_slots(layer, slots, machine).down.kernel, up_to);
  EXPECT_EQ(for_slots(layer, slots + 1, machine).down.kernel, beyond);
}

TEST(Choice, StreamingEndsAtTheDocumentedLimits) {
  using enum Kernel;
  Layer transposed = dense_layer();
  transposed.down = dense(768, 2048).adjoint();
  expect_switch(dense_layer(), kHopper, 2 * 128, kKMajorStream, kSm90Gemm);
  expect_switch(transposed, kAmpere, 2 * 128, kMnMajorStream, kPortableGemm);
  expect_switch(dense_layer(DType::kFloat32), kHopper, 2 * 128, kFloatStream, kPortableGemm);
  expect_switch(dense_layer(), kCpu, 12 * 128, kCpuStream, kCpuGemm);
  expect_switch(transposed, kCpu, 8 * 128, kCpuStream, kCpuGemm);
  expect_switch(dense_layer(), kAmx, 5 * 128, kCpuStream, kCpuGemm);
  expect_switch(dense_layer(DType::kFloat16), kAmx, 12 * 128, kCpuStream, kCpuGemm);
  expect_switch(dense_layer(kBf16, 65536), kHopper, 8192, kKMajorStream, kSm90Gemm);
}

TEST(Choice, PackedWeightsStreamLongerUnlessHoppersGemmFillsTheGpu) {
  using enum Kernel;
  Layer adapted = packed_layer();
  adapted.down.lora.a.rows = 8;
  expect_switch(adapted, kHopper, 4 * 128, kPackedStream, kSm90PackedGemm);
  adapted.up.lora.a.rows = 248;
  expect_switch(adapted, kHopper, 57344 / 256, kPackedStream, kSm90PackedGemm);
  expect_switch(packed_layer(48), kHopper, 3 * 48 - 1, kPackedStream, kWideTeamStream);
  expect_switch(packed_layer(11), kHopper, 32 * 11, kWideTeamStream, kSm90PackedGemm);
  expect_switch(packed_layer(10), kHopper, 32 * 10, kTeamStream, kSm90PackedGemm);
  for (const Machine& machine : {kAmpere, kPortableHopper}) {
    expect_switch(packed_layer(), machine, 7 * 128, kPackedStream, kTeamStream);
    expect_switch(packed_layer(), machine, 32 * 128, kTeamStream, kPortableGemm);
  }
  expect_switch({packed(1532, 2048), packed(2048, 766), 128}, kHopper, 2 * 128, kPlainStream,
                kSm90Gemm);
}

TEST(Choice, WideTeamsTakeFewSlotsIfTheyHaveMuchToReadAndFillTheGpu) {
  using enum Kernel;
  const auto in_mxfp4 = [](Layer layer) {
    layer.up.packed.format = layer.down.packed.format = WeightFormat::kMxfp4;
    return layer;
  };
  // An expert has 2.25 MiB of codes, so 57 have 128.
  expect_switch(packed_layer(), kHopper, 56, kPackedStream, kWideTeamStream);
  // An expert has 16 tiles, so 8 have one for nearly every multiprocessor.
  expect_switch({packed(28672, 4096), packed(4096, 14336), 8}, kHopper, 7, kPackedStream,
                kWideTeamStream);
  expect_switch(in_mxfp4(packed_layer()), kHopper, 3 * 128 - 1, kPackedStream, kWideTeamStream);
  expect_switch(in_mxfp4({packed(5760, 2880), packed(2880, 2880), 32}), kHopper, 10, kPackedStream,
                kWideTeamStream);
}

TEST(Choice, Fp8ProductsNeedHopperAndScalesThatSuitThem) {
  using enum Kernel;
  Layer layer = packed_layer();
  layer.allows_fp8 = true;
  for (Linear* linear : {&layer.up, &layer.down}) {
    linear->packed.row_shift = linear->packed.col_shift = 7;
    linear->packed.scales.cols = 6;
  }
  expect_switch(layer, kHopper, 32 * 128, kWideTeamStream, kSm90Fp8Gemm);
  EXPECT_TRUE(choose(layer, {{memory, kBf16, 1, 2048}, 1, false, 1}, kHopper).has_fp8_products());
  for (const Machine& machine : {kCpu, kAmpere, kPortableHopper})
    EXPECT_FALSE(for_slots(layer, 9000, machine).has_fp8_products());
  layer.down.packed.row_shift = 0;
  EXPECT_FALSE(for_slots(layer, 9000, kHopper).has_fp8_products());
  layer.down.packed.scales.cols = 1;
  EXPECT_TRUE(for_slots(layer, 9000, kHopper).has_fp8_products());
  layer.up.packed.format = WeightFormat::kInt4;
  EXPECT_FALSE(for_slots(layer, 9000, kHopper).has_fp8_products());
}

TEST(Choice, OnlyInferenceWithIdsIsStreamed) {
  const ConstMatrix x(memory, kBf16, 1, 2048);
  EXPECT_EQ(choose(dense_layer(), {x, 8, true, 8}, kHopper).path, Path::kStream);
  EXPECT_EQ(choose(dense_layer(), {x, 8, false, 8}, kHopper).path, Path::kGemm);
  EXPECT_EQ(choose(dense_layer(), {x, 8, true, 8, true}, kHopper).path, Path::kGemm);
  EXPECT_EQ(for_slots(dense_layer(DType::kFloat64), 1, kCpu).path, Path::kGemm);
}

TEST(Choice, OnlyDataCentreBlackwellTakesPyTorchsGemmAndOnlyWhereThatIsOneLaunch) {
  const auto uses_torch = [](const Layer& layer, int capability,
                             GemmOverride gemm = GemmOverride::kAuto) {
    const Machine machine{DeviceInfo{capability, 148, 99 << 10, false}, gemm, false, true};
    return for_slots(layer, 1 << 14, machine).path == Path::kTorchGemm;
  };
  EXPECT_TRUE(uses_torch(dense_layer(kBf16, 1023), 100));
  EXPECT_FALSE(uses_torch(dense_layer(), 100, GemmOverride::kPortable));
  for (const int capability : {80, 90, 120}) {
    EXPECT_FALSE(uses_torch(dense_layer(), capability));
    EXPECT_TRUE(uses_torch(dense_layer(), capability, GemmOverride::kTorch));
  }
  for (const Layer& layer : {dense_layer(DType::kFloat16), dense_layer(kBf16, 1024), packed_layer(),
                             Layer{dense(64, 2049), dense(2049, 32), 8}})
    EXPECT_FALSE(uses_torch(layer, 100));
}

TEST(Choice, AGemmFollowsFromItsOperandsAndNotFromItsRows) {
  using enum Kernel;
  const auto kernel = [](const GemmJob& job, const Machine& on = kHopper) {
    return choose_gemm(job, on).kernel;
  };
  for (const int64_t rows : {1, 1 << 20}) {
    EXPECT_EQ(kernel(linear_job(dense(72, 72), rows)), kSm90Gemm);
    EXPECT_EQ(kernel(linear_job(dense(64, 72), rows)), kNarrowGemm);
    EXPECT_EQ(kernel(linear_job(packed(8, 32), rows)), kSm90PackedGemm);
    EXPECT_EQ(kernel(linear_job(dense(72, 72), rows), kPortableHopper), kPortableGemm);
  }
  GemmJob repeated = linear_job(dense(72, 72));
  repeated.linear.expert_stride = 0;
  for (const GemmJob& job : {repeated, linear_job(dense(72, 72, DType::kFloat32)),
                             linear_job(dense(76, 72)), linear_job(packed(12, 32))})
    EXPECT_EQ(kernel(job), kPortableGemm);
  EXPECT_EQ(kernel(linear_job(dense(72, 68))), kUnalignedGemm);
  EXPECT_EQ(kernel(linear_job(dense(72, 72, DType::kFloat64))), kUnalignedGemm);

  GemmJob forward = linear_job(packed(64, 64));
  GemmJob adjoint = linear_job(packed(64, 64).adjoint());
  forward.rows.data = adjoint.rows.data = memory + 2;
  EXPECT_EQ(kernel(forward), kSm90PackedGemm);
  EXPECT_EQ(kernel(adjoint), kUnalignedGemm);
}

TEST(Choice, WeightsAreDequantisedFirstOnlyWhereNoKernelReadsThemQuickly) {
  const auto at_a_time = [](const Layer& layer, int64_t rows_per_expert, const Machine& machine) {
    return for_slots(layer, rows_per_expert * layer.num_experts, machine).up.staged_experts;
  };
  EXPECT_EQ(at_a_time(packed_layer(), 639, kAmpere), 0);
  EXPECT_EQ(at_a_time(packed_layer(), 640, kAmpere), 24);
  EXPECT_EQ(at_a_time(packed_layer(16), 640, kAmpere), 0);
  EXPECT_EQ(at_a_time(packed_layer(16), 1280, kAmpere), 3);
  EXPECT_EQ(at_a_time(packed_layer(), 1 << 14, kHopper), 0);
  EXPECT_EQ(at_a_time(packed_layer(), 1 << 14, kCpu), 0);
  for (const Machine& machine : {kCpu, kHopper})
    EXPECT_GT(at_a_time({packed(1536, 2046), packed(2046, 768), 2}, 50, machine), 0);
  const Layer wide{packed(64, 64, DType::kFloat32), packed(64, 32, DType::kFloat32), 4};
  EXPECT_EQ(at_a_time(wide, 50, kHopper), 4);
}

TEST(Choice, ActivationsAreReorderedOnlyBetweenTwoPackedGemms) {
  const auto order = [](const Layer& layer, const Machine& machine) {
    return for_slots(layer, 1 << 14, machine).activation_order.codes_per_byte;
  };
  EXPECT_EQ(order(packed_layer(), kHopper), 2);
  EXPECT_EQ(order(packed_layer(), kAmpere), 0);
  EXPECT_EQ(order({dense(1536, 2048), packed(2048, 768), 128}, kHopper), 0);
  EXPECT_EQ(order({packed(1536, 2048), dense(2048, 768), 128}, kHopper), 0);
}

TEST(KOrder, PermutesEachRunAndHasAnInverse) {
  for (const KOrder order : {KOrder{0}, KOrder{1}, KOrder{2}}) {
    for (int32_t col = 0; col < 3 * kRun; ++col) {
      EXPECT_EQ(order.column(order.place(col)), col);
      EXPECT_EQ(order.place(col) / kRun, col / kRun);
    }
  }
}

}  // namespace
}  // namespace tokenyard::detail
