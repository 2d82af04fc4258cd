#include "kernels/cuda/quantized/gemm_plan.h"

#include <algorithm>
#include <bit>

namespace baton::cuda {
namespace {

int LargestTileBytes(const TileGemmArgs& args) {
  int bytes = 0;
  for (int i = 0; i < args.num_segments; ++i) {
    bytes = std::max(bytes, args.segments[i].shape.bytes());
  }
  return bytes;
}

int PowerOfTwoAtLeast(int value) { return static_cast<int>(std::bit_ceil<unsigned>(value)); }

}  // namespace

WarpGemmPlan PlanWarpGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant) {
  constexpr int kMaxRowWarps = kMaxGemmWarps / 2;
  constexpr int kWantedStages = 4;
  WarpGemmPlan plan = {.num_tokens = std::min(args.in.rows, kMaxWarpGemmTokens),
                       .row_warps = 1,
                       .col_warps = 1,
                       .tile_bytes = LargestTileBytes(args)};
  // As few rows to a block as leave the same number of waves.
  const int room = kPortableSharedBytes / kWantedStages;
  const int max_row_warps = std::min(kMaxRowWarps, (room - plan.input_bytes()) / plan.tile_bytes);
  const int wave = std::max(1, num_sms / CeilDiv(args.in.rows, kMaxWarpGemmTokens));
  const int max_blocks = RoundUp(args.NumRowBlocks(max_row_warps), wave);
  while (args.NumRowBlocks(plan.row_warps) > max_blocks) ++plan.row_warps;

  const int col_tiles = args.segments[0].num_col_tiles();
  if (!batch_invariant) plan.col_warps = std::min(kMaxGemmWarps / plan.row_warps, col_tiles);
  while (plan.stage_bytes() > room) --plan.col_warps;
  const int num_stages = std::min({kPortableSharedBytes / plan.stage_bytes(), kMaxWarpStages,
                                   CeilDiv(col_tiles, plan.col_warps) + 1});
  plan.num_stages = num_stages / 2 * 2;
  const int sum_tokens = plan.num_tokens <= 8 ? 8 : kMaxWarpGemmTokens;
  plan.shared_bytes =
      std::max<int>(plan.num_stages * plan.stage_bytes(),
                    plan.col_warps * sum_tokens * SumsStride(plan.row_warps) * sizeof(float));
  return plan;
}

WarpgroupGemmPlan PlanWarpgroupGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant) {
  const int tokens = std::clamp(PowerOfTwoAtLeast(args.in.rows), kMinBlockTokens, kMaxBlockTokens);
  const int blocks_per_sm = tokens == kMaxBlockTokens ? 1 : 2;
  const int num_blocks = CeilDiv(args.in.rows, tokens) * args.NumRowBlocks(kBlockRowTiles);
  const int col_tiles = args.segments[0].num_col_tiles();
  // A cluster lies within one group of SMs. One that takes more than two of them leaves some idle.
  const int max_splits = batch_invariant ? 1 : 2 * blocks_per_sm;
  const int wanted_splits = std::min(num_sms * blocks_per_sm / num_blocks, col_tiles / 2);
  const auto num_splits =
      static_cast<int>(std::bit_floor<unsigned>(std::clamp(wanted_splits, 1, max_splits)));

  // A ring is no longer than it can fill, which leaves room for the next kernel's blocks.
  const int stage_bytes = tokens * kTileCols * 2 + kBlockRowTiles * LargestTileBytes(args);
  const int num_stages = std::clamp(
      std::min(kHopperSharedBytes / blocks_per_sm / stage_bytes, CeilDiv(col_tiles, num_splits)), 2,
      kMaxRingStages);
  return {.tokens_per_block = tokens,
          .num_splits = num_splits,
          .ring_bytes = std::max<int>(num_stages * stage_bytes,
                                      tokens * SumsStride(kBlockRowTiles) * sizeof(float))};
}

}  // namespace baton::cuda
