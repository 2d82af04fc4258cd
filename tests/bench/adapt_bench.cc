// What 32 adapters of rank 16 add to each Linear of a layer, at the shape of Llama-3.1-8B.
#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>
#include <string_view>
#include <vector>

#include "absl/strings/str_format.h"
#include "tests/bench/support/op_bench.h"

namespace baton {
namespace {

constexpr int kAdapters = 32;
constexpr int kRank = 16;
constexpr int kMaxTokens = 8192;
// Enough that no cache holds a layer until its next turn.
constexpr int kLayers = 8;

struct Projection {
  std::string_view name;
  int inputs;
  std::array<int, kMaxAdapterParts> part_cols;
};

class AdaptBench : OpBench {
 public:
  AdaptBench() : OpBench(/*on_cpu=*/false) {
    QCHECK_OK(backend_->Prepare({.num_heads = 32,
                                 .num_kv_heads = 8,
                                 .head_dim = 128,
                                 .max_num_tokens = kMaxTokens,
                                 .max_num_seqs = 1}));
  }

  void Run(const Projection& projection) {
    const auto& [name, inputs, part_cols] = projection;
    const int outputs = std::accumulate(part_cols.begin(), part_cols.end(), 0);
    const int num_parts = kMaxAdapterParts - static_cast<int>(std::ranges::count(part_cols, 0));
    std::vector<LoadedWeight> weights;
    weights.reserve(kLayers);
    for (int layer = 0; layer < kLayers; ++layer) {
      weights.push_back(
          OrDie(backend_->LoadWeight({.parts = {{.rows = outputs}}, .cols = inputs})));
    }
    AdaptArgs adapt = MakeSlots(num_parts * inputs, outputs);
    adapt.part_cols = part_cols;
    adapt.scratch = static_cast<float*>(
        Allocate(AdaptScratchBytes(kMaxTokens / kAdapterTileTokens, num_parts, kRank, inputs)));
    absl::PrintF("adapters, %s:", name);
    for (const int num_tokens : {2 * kAdapters, kMaxTokens}) {
      adapt.tiles = MakeTiles(num_tokens);
      adapt.in = Normal(num_tokens, inputs);
      adapt.out = Normal(num_tokens, outputs);
      const auto time = [&](bool adapts) {
        return Seconds(kLayers, [&](int layer) {
          backend_->Linear({.out = adapt.out, .in = adapt.in, .weight = weights[layer].weight});
          adapt.site = layer;
          if (adapts) backend_->Adapt(adapt);
        });
      };
      const double base = time(false);
      absl::PrintF("  %d tokens, %.1f + %.1f us", num_tokens, base * 1e6,
                   (time(true) - base) * 1e6);
    }
    absl::PrintF("\n");
  }

 private:
  AdaptArgs MakeSlots(int a_rows, int b_rows) {
    constexpr int kRowBytes = kRank * 2;
    constexpr int kHeaderRows = CeilDiv<int>(kLayers * sizeof(AdapterSite), kRowBytes);
    std::vector<AdapterSite> sites;
    int64_t rows = kHeaderRows;
    for (int layer = 0; layer < kLayers; ++layer, rows += a_rows + b_rows) {
      sites.push_back({rows * kRowBytes, (rows + a_rows) * kRowBytes, kRank});
    }
    auto* slots = static_cast<std::byte*>(Normal(kAdapters * static_cast<int>(rows), kRank).data);
    for (int slot = 0; slot < kAdapters; ++slot) {
      backend_->CopyToDevice(slots + slot * rows * kRowBytes, sites.data(),
                             kLayers * sizeof(AdapterSite));
    }
    backend_->Synchronize();
    return {.slots = slots, .slot_bytes = static_cast<size_t>(rows * kRowBytes), .max_rank = kRank};
  }

  // Each adapter has an equal run of the tokens.
  AdapterTiles MakeTiles(int num_tokens) {
    const int per_adapter = num_tokens / kAdapters;
    const int per_tile = std::min(per_adapter, kAdapterTileTokens);
    std::vector<AdapterTile> tiles;
    for (int first = 0; first < num_tokens; first += per_tile) {
      AdapterTile& tile = tiles.emplace_back(AdapterTile{.slot = first / per_adapter});
      tile.tokens.fill(-1);
      std::iota(tile.tokens.begin(), tile.tokens.begin() + per_tile, first);
    }
    return {Upload(tiles), static_cast<int>(tiles.size())};
  }
};

}  // namespace
}  // namespace baton

int main() {
  baton::AdaptBench bench;
  bench.Run({"qkv", 4096, {4096, 1024, 1024}});
  bench.Run({"output", 4096, {4096}});
  bench.Run({"gate and up", 4096, {14336, 14336}});
  bench.Run({"down", 14336, {4096}});
}
