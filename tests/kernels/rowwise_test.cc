// Embed, AddNorm and RopeStore.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "gmock/gmock.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

class EmbedTest : public OpTest {
 protected:
  void Check(int rows, int cols, DType table_dtype, bool with_positions, int first_token = 0,
             float scale = 1) {
    SCOPED_TRACE(absl::StrFormat("%d x %d from %s", rows, cols, NameOf(table_dtype)));
    constexpr int kVocabulary = 1001;
    constexpr int kNumPositions = 70;
    const std::vector<HostPart> table = {
        {random_.Normals(kVocabulary, cols, table_dtype), table_dtype}};
    const std::vector<HostPart> position_table = {
        {random_.Normals(kNumPositions, cols, table_dtype), table_dtype}};
    std::vector<int32_t> token_table = random_.Integers(500, kVocabulary);
    const std::vector<int32_t> indices = random_.Integers(rows, 500);
    token_table[indices.front()] = 0;
    token_table[indices.back()] = kVocabulary - 1;
    const std::vector<int32_t> positions = random_.Integers(rows, kNumPositions);

    // A shard holds all but so many rows at either end.
    HostMatrix held(kVocabulary - 2 * first_token, cols);
    std::copy_n(table[0].values[first_token].begin(), held.values.size(), held.values.begin());

    const LoadedWeight weight = LoadParts(backend(), std::vector<HostPart>{{held, table_dtype}});
    const LoadedWeight position_weight = LoadParts(backend(), position_table);
    const DeviceArray device_token_table(backend(), token_table);
    const DeviceArray device_indices(backend(), indices);
    const DeviceArray device_positions(backend(), positions);
    const DeviceMatrix out(backend(), dtype(), rows, cols);
    backend().Embed({.out = out.view(),
                     .table = weight.weight,
                     .token_table = device_token_table.data(),
                     .token_indices = device_indices.data(),
                     .position_table = with_positions ? position_weight.weight : Weight(),
                     .positions = with_positions ? device_positions.data() : nullptr,
                     .first_token = first_token,
                     .scale = scale});

    HostMatrix expected =
        GatherRows(GatherRows(StackParts(backend(), table), token_table), indices);
    for (int row = 0; row < rows; ++row) {
      const int entry = token_table[indices[row]] - first_token;
      if (entry < 0 || entry >= held.rows) std::ranges::fill(expected[row], 0);
    }
    for (float& value : expected.values) value = RoundTo(dtype(), value * scale);
    if (with_positions) {
      const HostMatrix added = GatherRows(StackParts(backend(), position_table), positions);
      expected = RoundedSum(expected, added, dtype());
    }
    ABSL_EXPECT_OK(Compare(out.Read(), ExpectedMatrix(expected)));
  }
};
BATON_INSTANTIATE_OP_TEST(EmbedTest, AllBackends());

TEST_P(EmbedTest, ReadsRowsThroughTheTokenTable) {
  Check(1, 64, DType::kBF16, /*with_positions=*/false);
  Check(130, 576, DType::kF16, /*with_positions=*/false);
  Check(9, 4104, DType::kF32, /*with_positions=*/false);
}

TEST_P(EmbedTest, AddsPositions) {
  Check(1, 72, DType::kF32, /*with_positions=*/true);
  Check(33, 768, DType::kBF16, /*with_positions=*/true);
}

TEST_P(EmbedTest, GivesZerosForTheTokensOfOtherShards) {
  Check(40, 72, DType::kBF16, /*with_positions=*/false, /*first_token=*/300);
  Check(40, 72, DType::kBF16, /*with_positions=*/true, /*first_token=*/300);
}

TEST_P(EmbedTest, Scales) {
  Check(40, 1152, DType::kBF16, /*with_positions=*/false, /*first_token=*/300, /*scale=*/33.94F);
}

TEST_P(EmbedTest, ScalesAQuantizedTable) {
  constexpr int kRows = 70;
  constexpr int kCols = 256;
  constexpr float kScale = 33.94F;
  const auto matrix = RandomQuantizedMatrix(kMxfp4Encoding, kRows, kCols, /*seed=*/1);
  const absl::StatusOr<LoadedWeight> table = backend().LoadWeight(
      {.parts = {{.rows = kRows, .quantized = matrix}}, .cols = kCols, .is_table = true});
  ABSL_ASSERT_OK(table);
  const DeviceArray indices(backend(), random_.Permutation(kRows));
  const auto embed = [&](float scale) {
    const DeviceMatrix out(backend(), dtype(), kRows, kCols);
    backend().Embed({.out = out.view(),
                     .table = table->weight,
                     .token_table = indices.data(),
                     .token_indices = indices.data(),
                     .scale = scale});
    return out.Read();
  };
  HostMatrix expected = embed(1);
  ASSERT_GT(std::ranges::max(expected.values), 0);
  for (float& value : expected.values) value = RoundTo(dtype(), value * kScale);
  ABSL_EXPECT_OK(Compare(embed(kScale), ExpectedMatrix(expected)));
}

struct NormCase {
  NormKind kind = NormKind::kRms;
  int rows = 0;
  int cols = 0;
  bool delta = true;
  bool bias = false;
  std::vector<int32_t> row_indices;
  float stddev = 1;
  float mean = 0.5F;
  bool delta_gain = false;
  bool norm_before_add = false;
};

class AddNormTest : public OpTest {
 protected:
  // The back end's residual + Normalize(delta), whose last bit the reference cannot tell.
  HostMatrix CheckedSum(const HostMatrix& residual, const HostMatrix& delta,
                        const NormInputs& norm) {
    const DeviceMatrix sum(backend(), dtype(), residual);
    const DeviceMatrix device_delta(backend(), dtype(), delta);
    const DeviceArray gain(backend(), norm.gain);
    const DeviceMatrix unused(backend(), dtype(), delta.rows, delta.cols);
    backend().AddNorm({.out = unused.view(),
                       .residual = sum.view(),
                       .delta = device_delta.view(),
                       .gain = gain.data(),
                       .epsilon = norm.epsilon,
                       .delta_gain = gain.data()});
    ExpectedMatrix expected = ReferenceNorm(delta, norm, DType::kF32);
    for (size_t i = 0; i < expected.cells.size(); ++i) {
      expected.cells[i].value += residual.values[i];
      expected.cells[i] = expected.cells[i].RoundedTo(DType::kF32).RoundedTo(dtype());
    }
    ABSL_EXPECT_OK(Compare(sum.Read(), expected));
    return sum.Read();
  }

  void Check(const NormCase& test) {
    SCOPED_TRACE(absl::StrFormat(
        "%s norm of %d x %d", test.kind == NormKind::kRms ? "RMS" : "layer", test.rows, test.cols));
    const HostMatrix residual =
        random_.Normals(test.rows, test.cols, dtype(), test.stddev, test.mean);
    const HostMatrix delta = random_.Normals(test.rows, test.cols, dtype(), test.stddev);
    const NormInputs norm{.kind = test.kind,
                          .gain = random_.Floats(test.cols, 0.5F, 1),
                          .bias = random_.Floats(test.bias ? test.cols : 0, 1),
                          .epsilon = 1e-5F};
    const bool gathers = !test.row_indices.empty();
    const NormInputs delta_norm{.gain = random_.Floats(test.delta_gain ? test.cols : 0, 0.5F, 2),
                                .epsilon = norm.epsilon};
    HostMatrix sum = test.delta ? RoundedSum(residual, delta, dtype()) : residual;
    if (test.delta && test.delta_gain) sum = CheckedSum(residual, delta, delta_norm);
    HostMatrix x = test.norm_before_add ? residual : sum;
    if (gathers) x = GatherRows(x, test.row_indices);

    const DeviceMatrix device_residual(backend(), dtype(), residual);
    const DeviceMatrix device_delta(backend(), dtype(), delta);
    const DeviceArray row_indices(backend(), test.row_indices);
    const DeviceArray gain(backend(), norm.gain);
    const DeviceArray bias(backend(), norm.bias);
    const DeviceArray delta_gain(backend(), delta_norm.gain);
    const DeviceMatrix out(backend(), dtype(), x.rows, x.cols);
    backend().AddNorm({.out = out.view(),
                       .residual = device_residual.view(),
                       .delta = test.delta ? device_delta.view() : Matrix(),
                       .row_indices = row_indices.data(),
                       .kind = norm.kind,
                       .gain = gain.data(),
                       .bias = bias.data(),
                       .epsilon = norm.epsilon,
                       .delta_gain = delta_gain.data(),
                       .norm_before_add = test.norm_before_add});

    ABSL_EXPECT_OK(Compare(out.Read(), ReferenceNorm(x, norm, dtype())));
    ABSL_EXPECT_OK(Compare(device_residual.Read(), ExpectedMatrix(gathers ? residual : sum)));
    ABSL_EXPECT_OK(Compare(device_delta.Read(), ExpectedMatrix(delta)));
  }
};
BATON_INSTANTIATE_OP_TEST(AddNormTest, AllBackends());

TEST_P(AddNormTest, NormalisesEveryWidth) {
  for (const int cols : {64, 72, 576, 960, 2048, 4096, 5128, 8192}) {
    Check({.kind = NormKind::kRms, .rows = 5, .cols = cols});
    Check({.kind = NormKind::kLayer, .rows = 5, .cols = cols, .bias = true});
  }
}

TEST_P(AddNormTest, HonoursEachOption) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    Check({.kind = kind, .rows = 1, .cols = 576, .bias = true});
    Check({.kind = kind, .rows = 300, .cols = 576, .delta = false});
    Check({.kind = kind, .rows = 40, .cols = 960, .row_indices = {39, 0, 7, 7, 20}});
    Check({.kind = kind, .rows = 41, .cols = 960, .delta = false, .row_indices = {40}});
  }
}

TEST_P(AddNormTest, NormalisesTheDeltaOrTheResidualAlone) {
  for (NormCase test :
       std::vector<NormCase>{{.rows = 5, .cols = 72, .stddev = 20},
                             {.kind = NormKind::kLayer, .rows = 3, .cols = 5128, .bias = true},
                             {.rows = 9, .cols = 2304, .row_indices = {8, 0, 0}},
                             {.rows = 2, .cols = 576, .delta = false}}) {
    for (const int options : {1, 2, 3}) {
      test.delta_gain = (options & 1) != 0;
      test.norm_before_add = (options & 2) != 0;
      Check(test);
    }
  }
}

TEST_P(AddNormTest, HandlesExtremeScales) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    // Epsilon outweighs the variance; then all is zero; then the squares overflow float16.
    Check({.kind = kind, .rows = 2, .cols = 576, .stddev = 1e-3F, .mean = 0});
    Check({.kind = kind, .rows = 3, .cols = 576, .stddev = 0, .mean = 0});
    Check({.kind = kind, .rows = 4, .cols = 576, .stddev = 3000});
  }
}

class RopeStoreTest : public OpTest {
 protected:
  void Check(const Heads& heads, const BatchShape& shape, bool normalise, bool rotate,
             int rotary_dim = 0) {
    SCOPED_TRACE(absl::StrFormat("%d/%d heads of %d, normalise %v, rotate %v", heads.num_heads,
                                 heads.num_kv_heads, heads.head_dim, normalise, rotate));
    const HostBatch batch(shape, random_);
    const int gain_size = normalise ? heads.head_dim : 0;
    const int num_positions = rotate ? std::ranges::max(batch.positions) + 1 : 0;
    const RopeInputs inputs{
        .qkv = random_.Normals(batch.num_tokens(), heads.qkv_cols(), dtype(), 0.1F),
        .cos_sin = CosSinTable(num_positions, rotary_dim == 0 ? heads.head_dim : rotary_dim),
        .query_gain = random_.Floats(gain_size, 0.5F, 1),
        .key_gain = random_.Floats(gain_size, 0.5F, 2),
        .epsilon = 1e-3F};

    const DeviceBatch device_batch(backend(), batch);
    const DeviceMatrix qkv(backend(), dtype(), inputs.qkv);
    const DeviceMatrix cache(backend(), kv_dtype(), heads.CacheRows(batch.num_blocks),
                             heads.head_dim);
    const DeviceArray cos_sin(backend(), inputs.cos_sin.values);
    const DeviceArray query_gain(backend(), inputs.query_gain);
    const DeviceArray key_gain(backend(), inputs.key_gain);
    backend().RopeStore({.qkv = qkv.view(),
                         .batch = device_batch.view(),
                         .cache = heads.AsCache(cache.view()),
                         .num_heads = heads.num_heads,
                         .cos_sin = cos_sin.data(),
                         .query_gain = query_gain.data(),
                         .key_gain = key_gain.data(),
                         .epsilon = inputs.epsilon,
                         .rotary_dim = rotary_dim});

    RopeOutputs expected = ReferenceRopeStore(inputs, batch, heads, dtype());
    if (fp8_kv_cache_) {
      for (Estimate& cell : expected.cache.cells) cell = cell.RoundedTo(DType::kFp8);
    }
    const HostMatrix rows = qkv.Read();
    HostMatrix queries(rows.rows, expected.queries.cols);
    for (int row = 0; row < rows.rows; ++row) {
      std::ranges::copy(rows[row].first(queries.cols), queries[row].begin());
    }
    ABSL_EXPECT_OK(Compare(queries, expected.queries));
    ABSL_EXPECT_OK(Compare(cache.Read(), expected.cache));
  }
};
BATON_INSTANTIATE_OP_TEST(RopeStoreTest, AllBackends());

TEST_P(RopeStoreTest, WritesQueriesAndOnlyItsOwnSlots) {
  const BatchShape shape{.decodes = {1, 16, 0, 17, 300, 0}, .prefills = {{33, 0}, {20, 27}}};
  for (const Heads& heads : {Heads{9, 3, 64}, Heads{8, 2, 128}, Heads{1, 1, 256}}) {
    Restart(heads);
    for (const bool normalise : {false, true}) {
      Check(heads, shape, normalise, /*rotate=*/true);
      Check(heads, shape, normalise, /*rotate=*/false);
    }
  }
}

TEST_P(RopeStoreTest, RoundsToAnFp8Cache) {
  fp8_kv_cache_ = true;
  for (const Heads& heads : {Heads{9, 3, 64}, Heads{8, 2, 128}, Heads{1, 1, 256}}) {
    Restart(heads);
    Check(heads, {.decodes = {17, 0}, .prefills = {{20, 27}}}, /*normalise=*/true, /*rotate=*/true);
  }
}

TEST_P(RopeStoreTest, SaturatesAnFp8Cache) {
  fp8_kv_cache_ = true;
  const Heads heads{1, 1, 64};
  Restart(heads);
  const HostBatch batch({.decodes = {1}}, random_);
  HostMatrix values(1, heads.qkv_cols(), 1000);
  std::ranges::fill(values[0].last(heads.head_dim), -512);
  const DeviceBatch device_batch(backend(), batch);
  const DeviceMatrix qkv(backend(), dtype(), values);
  const DeviceMatrix cache(backend(), kv_dtype(), heads.CacheRows(batch.num_blocks),
                           heads.head_dim);
  backend().RopeStore({qkv.view(), device_batch.view(), heads.AsCache(cache.view()), 1});
  const HostMatrix stored = cache.Read();
  EXPECT_THAT(stored[heads.KeyRow(batch.slots[0], 0)], testing::Each(448));
  EXPECT_THAT(stored[heads.ValueRow(batch.slots[0], 0)], testing::Each(-448));
}

TEST_P(RopeStoreTest, HandlesOneTokenOfManyHeads) {
  const Heads heads{64, 8, 128};
  Restart(heads);
  Check(heads, {.decodes = {40}}, /*normalise=*/true, /*rotate=*/true);
}

TEST_P(RopeStoreTest, RotatesAPartOfAnyHead) {
  const BatchShape shape{.decodes = {17, 0}, .prefills = {{20, 27}}};
  const std::pair<int, int> sizes[] = {{32, 0}, {32, 8},  {64, 16},  {64, 64},  {80, 0}, {80, 20},
                                       {96, 0}, {96, 24}, {128, 32}, {128, 96}, {256, 2}};
  for (const auto& [head_dim, rotary_dim] : sizes) {
    SCOPED_TRACE(absl::StrFormat("rotary_dim %d", rotary_dim));
    const Heads heads{5, 1, head_dim};
    for (const bool normalise : {false, true}) {
      fp8_kv_cache_ = normalise;
      Restart(heads);
      Check(heads, shape, normalise, /*rotate=*/true, rotary_dim);
      Check(heads, shape, !normalise, /*rotate=*/false, rotary_dim);
    }
  }
}

class OddHeadRopeStoreTest : public RopeStoreTest {};
BATON_INSTANTIATE_OP_TEST(OddHeadRopeStoreTest, CpuBackends());

TEST_P(OddHeadRopeStoreTest, HandlesPartialVectors) {
  for (const int head_dim : {8, 24, 80}) {
    const Heads heads{4, 2, head_dim};
    Restart(heads);
    Check(heads, {.decodes = {5}, .prefills = {{20, 3}}}, /*normalise=*/true, /*rotate=*/true);
  }
}

}  // namespace
}  // namespace baton
