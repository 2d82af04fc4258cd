// A plan that does not fit the GPU would fail only at launch, and only for its shape.
#include "kernels/cuda/quantized/gemm_plan.h"

#include <functional>

#include "absl/strings/str_format.h"
#include "gtest/gtest.h"

namespace baton::cuda {
namespace {

// What a block may ask for, from NVIDIA's table of compute capabilities.
constexpr int kAdaSharedBytes = 101376;
constexpr int kHopperBlockSharedBytes = 232448;
constexpr int kBarrierBytes = 2 * kMaxRingStages * 8;

TileGemmArgs Product(int tokens, int rows, int cols, TileFormat format) {
  return {.in = {.rows = tokens, .cols = cols},
          .num_segments = 1,
          .segments = {{.shape = {format}, .rows = rows, .cols = cols}}};
}

// With the smallest groups, which make the largest tiles.
void ForEachProduct(const std::function<void(const TileGemmArgs&)>& check) {
  for (int index = 0; index <= static_cast<int>(TileFormat::kPlain); ++index) {
    const auto format = static_cast<TileFormat>(index);
    for (const int tokens : {1, 8, 9, 17, 32, 33, 65, 129, 8192}) {
      for (const int rows : {8, 576, 4096, 28672, 128256}) {
        for (const int cols : {16, 272, 4096, 28672}) {
          SCOPED_TRACE(absl::StrFormat("format %d, %d x %d x %d", index, tokens, rows, cols));
          TileGemmArgs args = Product(tokens, rows, cols, format);
          args.segments[0].shape.group_shift = TraitsOf(format).min_group_size > kStepCols;
          check(args);
        }
      }
    }
  }
}

TEST(GemmPlanTest, PortablePlansFitEveryGpu) {
  ForEachProduct([](const TileGemmArgs& args) {
    for (const int num_sms : {20, 108}) {
      const WarpGemmPlan plan = PlanWarpGemm(args, num_sms, /*batch_invariant=*/false);
      ASSERT_LE(plan.tile_bytes,
                TraitsOf(args.segments[0].shape.format).code_bytes() + kMaxScaleBytes);
      ASSERT_GE(plan.col_warps, 1);
      ASSERT_LE(plan.col_warps, args.segments[0].num_col_tiles());
      ASSERT_LE(plan.num_warps(), kMaxGemmWarps);
      ASSERT_TRUE(plan.num_stages >= 2 && plan.num_stages <= kMaxWarpStages &&
                  plan.num_stages % 2 == 0);
      ASSERT_LE(plan.shared_bytes, kAdaSharedBytes);
    }
  });
}

TEST(GemmPlanTest, HopperPlansFitAnSm) {
  ForEachProduct([](const TileGemmArgs& args) {
    const WarpgroupGemmPlan plan = PlanWarpgroupGemm(args, 132, /*batch_invariant=*/false);
    const int stage_bytes =
        plan.tokens_per_block * kTileCols * 2 + kBlockRowTiles * args.segments[0].shape.bytes();
    ASSERT_GE(plan.ring_bytes, 2 * stage_bytes);
    ASSERT_LE(plan.ring_bytes + kBarrierBytes, kHopperBlockSharedBytes);
    ASSERT_EQ(plan.ring_bytes % 16, 0);
    ASSERT_LE(plan.num_splits, args.segments[0].num_col_tiles());
  });
}

TEST(GemmPlanTest, SplitsColumnsOnlyToFillTheGpu) {
  const TileGemmArgs few_rows = Product(1, 4096, 14336, TileFormat::kInt4);
  const TileGemmArgs many_rows = Product(1, 28672, 4096, TileFormat::kInt4);
  EXPECT_EQ(PlanWarpgroupGemm(few_rows, 132, /*batch_invariant=*/false).num_splits, 4);
  EXPECT_EQ(PlanWarpgroupGemm(few_rows, 132, /*batch_invariant=*/true).num_splits, 1);
  EXPECT_EQ(PlanWarpgroupGemm(many_rows, 132, /*batch_invariant=*/false).num_splits, 1);
}

}  // namespace
}  // namespace baton::cuda
