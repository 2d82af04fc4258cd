#include "kernels/cuda/quantized/gemm_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace baton::cuda {
namespace {
int Knob(const char* name, int value) {
  const char* text = std::getenv(name);
  return text == nullptr || *text == 0 ? value : std::atoi(text);
}
}  // namespace

TileGemmPlan PlanTileGemm(const TileGemmArgs& args, int num_sms, bool batch_invariant) {
  TileGemmPlan plan;
  const int tokens =
      std::clamp<int>(std::bit_ceil<unsigned>(args.in.rows), 8, Knob("K_TOKENS", kMaxBlockTokens));
  plan.tokens_per_block = tokens;
  const int token_blocks = CeilDiv(args.in.rows, tokens);
  plan.bands_per_block = std::min(
      MaxBlockBands(tokens),
      Knob("K_BANDS",
           tokens >= 64 && token_blocks * args.NumRowBlocks(4) * 4 >= num_sms * 3 ? 4 : 2));
  const int blocks = token_blocks * args.NumRowBlocks(plan.bands_per_block);
  const int wanted = Knob("K_BLOCKS", tokens <= 32 ? 2 * num_sms : num_sms);
  const int col_tiles = args.segments[0].num_col_tiles();
  plan.num_splits =
      std::bit_floor<unsigned>(std::clamp(std::min(wanted / blocks, col_tiles / 2), 1, 8));
  plan.num_splits = std::min(col_tiles, Knob("K_SPLITS", plan.num_splits));
  if (batch_invariant) plan.num_splits = 1;
  int tile_bytes = 0;
  for (int i = 0; i < args.num_segments; ++i)
    tile_bytes = std::max(tile_bytes, args.segments[i].shape.bytes());
  const int stage_bytes = tokens * kTileCols * 2 + plan.bands_per_block * kBandTiles * tile_bytes;
  const int budget = Knob("K_RING", tokens <= 16                                ? 74
                                    : tokens <= 64 && plan.bands_per_block == 2 ? 112
                                                                                : 224)
                     << 10;
  const int stages = std::clamp(std::min(budget / stage_bytes, CeilDiv(col_tiles, plan.num_splits)),
                                2, kMaxTileStages);
  plan.ring_bytes = std::max<int>(stages * stage_bytes,
                                  tokens * (plan.bands_per_block * kBandRows + 4) * sizeof(float));
  return plan;
}

}  // namespace baton::cuda
