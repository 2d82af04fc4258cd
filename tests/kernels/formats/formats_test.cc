// What kernels/formats does without a file. The importers' fixtures check decoding itself.

#include <cmath>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/backend.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "kernels/formats/slice.h"
#include "kernels/formats/small_float.h"

namespace baton {
namespace {

using ::testing::ElementsAre;

TEST(SmallFloatTest, RoundsToTheNearestE4M3AndTiesToEven) {
  for (uint8_t code = 0; code < 0x7E; ++code) {
    const float middle = (E4M3ToFloat(code) + E4M3ToFloat(code + 1)) / 2;
    EXPECT_EQ(FloatToE4M3(E4M3ToFloat(code)), code);
    EXPECT_EQ(FloatToE4M3(std::nextafter(middle, 0.0F)), code);
    EXPECT_EQ(FloatToE4M3(middle), code + code % 2);
    EXPECT_EQ(FloatToE4M3(-std::nextafter(middle, kMaxE4M3)), 0x80 + code + 1);
  }
  EXPECT_EQ(E4M3ToFloat(FloatToE4M3(1e30F)), kMaxE4M3);
}

std::vector<float> Rectangle(const std::vector<float>& values, int width, Range rows, Range cols) {
  std::vector<float> part;
  for (int row = rows.first; row < rows.end(); ++row) {
    for (int col = cols.first; col < cols.end(); ++col) part.push_back(values[row * width + col]);
  }
  return part;
}

double StoredBits(const QuantizedMatrix& matrix) {
  return matrix.cols() * BitsPerWeight(matrix.encoding(), matrix.cols());
}

class EncodingTest : public testing::TestWithParam<NamedEncoding> {
 protected:
  static std::shared_ptr<const QuantizedMatrix> Random(int rows, int cols, uint64_t seed = 1,
                                                       bool act_order = false) {
    return RandomQuantizedMatrix(GetParam().encoding, rows, cols, seed, act_order);
  }
};

INSTANTIATE_TEST_SUITE_P(Named, EncodingTest,
                         testing::ValuesIn(NamedEncodings().begin(), NamedEncodings().end()),
                         [](const auto& test) { return std::string(test.param.name); });

TEST_P(EncodingTest, RandomValuesHaveTheirMeanAndDeviation) {
  const std::vector<float> values = Dequantize(*Random(256, 512), 512);
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  // Three standard errors of the 1,024 zero points that the coarsest encoding has here.
  EXPECT_NEAR(mean, 0, 3 * kRandomWeightStddev / std::sqrt(2 * 1024));
  EXPECT_NEAR(std::sqrt(squares / count), kRandomWeightStddev, 0.15 * kRandomWeightStddev);
}

TEST_P(EncodingTest, RandomValuesDependOnTheSeed) {
  EXPECT_EQ(Dequantize(*Random(2, 256), 256), Dequantize(*Random(2, 256), 256));
  EXPECT_NE(Dequantize(*Random(2, 256), 256), Dequantize(*Random(2, 256, 2), 256));
}

TEST_P(EncodingTest, AnySliceKeepsItsValues) {
  constexpr int kCols = 768;
  for (const bool act_order : {false, true}) {
    const auto matrix = Random(5, kCols, 1, act_order);
    const std::vector<float> values = Dequantize(*matrix, kCols);
    for (const Range cols : {Range{0, kCols}, Range{256, 256}, Range{0, 192}, Range{384, 384},
                             Range{250, 13}, Range{767, 1}}) {
      SCOPED_TRACE(testing::Message() << act_order << " " << cols.first << " " << cols.count);
      const auto slice = SliceMatrix(matrix, {1, 3}, cols);
      EXPECT_EQ(slice->cols() % 16, 0);
      EXPECT_EQ(Dequantize(*slice, cols.count), Rectangle(values, kCols, {1, 3}, cols));

      const Range half = {cols.count / 2, cols.count - cols.count / 2};
      EXPECT_EQ(Dequantize(*SliceMatrix(slice, {1, 2}, half), half.count),
                Rectangle(values, kCols, {2, 2}, {cols.first + half.first, half.count}));
    }
  }
}

TEST_P(EncodingTest, ASliceOnTheEdgesOfGroupsNeedsNoGather) {
  const auto slice = SliceMatrix(Random(4, 768), {2, 2}, {256, 512});
  EXPECT_EQ(slice->cols(), 512);
  EXPECT_EQ(slice->encoding(), GetParam().encoding);
  EXPECT_TRUE(slice->input_columns().empty());
}

TEST(SliceTest, AShardOfSortedColumnsHoldsOnlyItsShare) {
  const auto matrix = RandomQuantizedMatrix(*FindEncoding("awq"), 1, 8192, 1, /*act_order=*/true);
  // An eighth of the inputs is about 16 columns of each group, which are padded to 32.
  EXPECT_LT(StoredBits(*SliceMatrix(matrix, {0, 1}, {1024, 1024})), 0.3 * StoredBits(*matrix));
  EXPECT_EQ(StoredBits(*SliceMatrix(matrix, {0, 1}, {0, 8192})), StoredBits(*matrix));
}

// The expected sizes are those of ggml's blocks.
TEST(BitsPerWeightTest, CountsScalesAndMins) {
  EXPECT_EQ(BitsPerWeight(*FindEncoding("q4_0"), 256), 18 * 8.0 / 32);
  EXPECT_EQ(BitsPerWeight(*FindEncoding("q5_1"), 256), 24 * 8.0 / 32);
  EXPECT_EQ(BitsPerWeight(*FindEncoding("q2_k"), 256), 84 * 8.0 / 256);
  EXPECT_EQ(BitsPerWeight(*FindEncoding("q6_k"), 256), 210 * 8.0 / 256);
}

TEST(MixTest, Q4KMGivesSomeMatricesMoreBits) {
  const auto choose = [](MatrixRole role, int layer = 0, int cols = 4096) {
    return ChooseEncoding("q4_k_m", {.role = role, .layer = layer, .num_layers = 30, .cols = cols});
  };
  std::vector<int> wide_layers;
  for (int layer = 0; layer < 30; ++layer) {
    EXPECT_EQ(choose(MatrixRole::kValue, layer), choose(MatrixRole::kDown, layer));
    if (choose(MatrixRole::kDown, layer) == FindEncoding("q6_k")) wide_layers.push_back(layer);
  }
  // As llama-quantize chose for SmolLM2-135M.
  EXPECT_THAT(wide_layers, ElementsAre(0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 26, 27, 28, 29));
  EXPECT_EQ(choose(MatrixRole::kAttentionOutput), FindEncoding("q4_k"));
  EXPECT_EQ(choose(MatrixRole::kEmbedding), FindEncoding("q4_k"));
  EXPECT_EQ(choose(MatrixRole::kHead), FindEncoding("q6_k"));
  EXPECT_EQ(choose(MatrixRole::kOther, 0, 896), FindEncoding("q5_0"));
  EXPECT_EQ(choose(MatrixRole::kHead, 0, 896), FindEncoding("q8_0"));
  EXPECT_EQ(choose(MatrixRole::kOther, 0, 48), std::nullopt);
}

TEST(MixTest, EveryNameQuantizesALayerButOnlyGgufsTheHead) {
  for (const std::string_view name : QuantizationNames()) {
    EXPECT_TRUE(ChooseEncoding(name, {.cols = 256}).has_value()) << name;
  }
  EXPECT_EQ(ChooseEncoding("awq", {.role = MatrixRole::kHead, .cols = 256}), std::nullopt);
}

}  // namespace
}  // namespace baton
