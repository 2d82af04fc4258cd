// Adapt and Activate.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "kernels/float16.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

using PartCols = std::array<int, kMaxAdapterParts>;

constexpr int kSite = 2;
constexpr size_t kHeaderBytes = 256;

struct HostAdapter {
  HostMatrix a;  // [parts * rank][inputs]
  HostMatrix b;  // [outputs][rank]
};

// Each of the two products is rounded once, after a sum in float.
void AddReference(const HostAdapter& adapter, const PartCols& part_cols, std::span<const float> in,
                  DType dtype, std::span<Estimate> out) {
  const int rank = adapter.b.cols;
  const auto add_product = [](Estimate& sum, Estimate x, double weight, size_t num_terms) {
    sum.value += x.value * weight;
    sum.error += std::abs(weight) * (x.error + std::abs(x.value) * std::sqrt(num_terms) * 0x1p-22);
  };
  for (int part = 0, col = 0; rank > 0 && part * rank < adapter.a.rows; ++part) {
    std::vector<Estimate> inner(rank);
    for (int r = 0; r < rank; ++r) {
      const std::span<const float> row = adapter.a[part * rank + r];
      for (size_t i = 0; i < in.size(); ++i) add_product(inner[r], {in[i]}, row[i], in.size());
      inner[r] = inner[r].RoundedTo(dtype);
    }
    for (const int end = col + part_cols[part]; col < end; ++col) {
      for (int r = 0; r < rank; ++r) add_product(out[col], inner[r], adapter.b[col][r], rank);
      out[col] = out[col].RoundedTo(dtype);
    }
  }
}

class AdaptTest : public OpTest {
 protected:
  // Slot s has ranks[s]. Tokens are dealt to the slots at random, and some to none.
  void Check(int num_tokens, int in_cols, PartCols part_cols, const std::vector<int>& ranks) {
    const int out_cols = std::reduce(part_cols.begin(), part_cols.end());
    SCOPED_TRACE(absl::StrFormat("%d tokens, %d to %d", num_tokens, in_cols, out_cols));
    const int num_parts = kMaxAdapterParts - static_cast<int>(std::ranges::count(part_cols, 0));
    const int max_rank = std::ranges::max(ranks);
    const size_t slot_bytes =
        kHeaderBytes + SizeOf(dtype()) * max_rank * (num_parts * in_cols + out_cols);
    std::vector<HostAdapter> adapters;
    std::vector<char> slots(ranks.size() * slot_bytes, -1);
    for (const int rank : ranks) {
      char* slot = &slots[adapters.size() * slot_bytes];
      adapters.push_back(
          {random_.Normals(num_parts * rank, in_cols, dtype(), 1 / std::sqrt(in_cols)),
           random_.Normals(out_cols, rank, dtype(), 0.25F)});
      WriteSlot(adapters.back(), slot);
    }

    const HostMatrix in = random_.Normals(num_tokens, in_cols, dtype());
    const HostMatrix before = random_.Normals(num_tokens, out_cols, dtype());
    ExpectedMatrix expected(before);
    std::vector<std::vector<int32_t>> tokens_of(ranks.size());
    for (const int32_t token : random_.Permutation(num_tokens)) {
      const size_t slot = token == 0 ? 0 : random_.Below(static_cast<int>(ranks.size()) + 1);
      if (slot == ranks.size()) continue;
      tokens_of[slot].push_back(token);
      AddReference(adapters[slot], part_cols, in[token], dtype(), expected[token]);
    }
    const std::vector<AdapterTile> tiles = MakeTiles(tokens_of);
    const int num_tiles = static_cast<int>(tiles.size());

    const DeviceArray device_slots(backend(), slots);
    const DeviceArray device_tiles(backend(), tiles);
    const DeviceBytes scratch(backend(),
                              AdaptScratchBytes(num_tiles, num_parts, max_rank, in_cols));
    const DeviceMatrix device_in(backend(), dtype(), in);
    const DeviceMatrix out(backend(), dtype(), before);
    backend().Adapt({.out = out.view(),
                     .in = device_in.view(),
                     .part_cols = part_cols,
                     .site = kSite,
                     .tiles = {device_tiles.data(), num_tiles},
                     .slots = device_slots.data(),
                     .slot_bytes = slot_bytes,
                     .max_rank = max_rank,
                     .scratch = static_cast<float*>(scratch.data())});
    ABSL_EXPECT_OK(Compare(out.Read(), expected));
  }

 private:
  void WriteSlot(const HostAdapter& adapter, char* slot) {
    const size_t b_offset = kHeaderBytes + adapter.a.values.size() * SizeOf(dtype());
    const AdapterSite site = {kHeaderBytes, static_cast<int64_t>(b_offset), adapter.b.cols};
    std::memcpy(slot + kSite * sizeof(site), &site, sizeof(site));
    int64_t index = 0;
    for (const HostMatrix* matrix : {&adapter.a, &adapter.b}) {
      for (const float value : matrix->values)
        StoreElement(slot + kHeaderBytes, dtype(), index++, value);
    }
  }

  // With padding at both ends.
  static std::vector<AdapterTile> MakeTiles(const std::vector<std::vector<int32_t>>& tokens_of) {
    std::vector<AdapterTile> tiles(1);
    for (int slot = 0; slot < std::ssize(tokens_of); ++slot) {
      for (size_t i = 0; i < tokens_of[slot].size(); ++i) {
        if (i % kAdapterTileTokens == 0) tiles.emplace_back(slot).tokens.fill(-1);
        tiles.back().tokens[i % kAdapterTileTokens] = tokens_of[slot][i];
      }
    }
    tiles.emplace_back();
    return tiles;
  }
};
BATON_INSTANTIATE_OP_TEST(AdaptTest, AllBackends());

TEST_P(AdaptTest, AddsEachTokensOwnAdapter) {
  Check(1, 64, {64}, {16});
  Check(70, 136, {1032, 40, 8}, {16, 0, 48});
  Check(9, 2312, {200, 200}, {32, 16, 16});
  Check(3, 8, {24}, {kMaxAdapterRank});
}

using ActivateTest = OpTest;
BATON_INSTANTIATE_OP_TEST(ActivateTest, AllBackends());

TEST_P(ActivateTest, IsThatOfALinearWithTheIdentityAsItsWeight) {
  constexpr int kRows = 5;
  constexpr int kCols = 48;
  LinearInputs inputs = {.in = random_.Normals(kRows, kCols, dtype(), 2), .weight = {kCols, kCols}};
  for (int i = 0; i < kCols; ++i) inputs.weight[i][i] = 1;
  const DeviceMatrix in(backend(), dtype(), inputs.in);
  for (const Activation activation : {Activation::kSilu, Activation::kGeluTanh}) {
    for (const bool gated : {false, true}) {
      inputs.activation = activation;
      inputs.gated = gated;
      const DeviceMatrix out(backend(), dtype(), kRows, gated ? kCols / 2 : kCols);
      backend().Activate({.out = out.view(), .in = in.view(), .activation = activation});
      ABSL_EXPECT_OK(Compare(out.Read(), ReferenceLinear(inputs, dtype())));
    }
  }
}

}  // namespace
}  // namespace baton
