// QuantizerOps.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <vector>

#include "absl/status/status_matchers.h"
#include "gmock/gmock.h"
#include "kernels/float16.h"
#include "kernels/formats/e8p_codebook.h"
#include "kernels/formats/encoding.h"
#include "kernels/quantizer_ops.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/e8p_reference.h"

namespace baton {
namespace {

using enum NumberFormat;

// With the tails that Random::Normal lacks.
HostMatrix Gaussians(int rows, int cols) {
  HostMatrix matrix(rows, cols);
  std::mt19937 generator(rows);
  std::normal_distribution<float> normal;
  for (float& value : matrix.values) value = normal(generator);
  return matrix;
}

double MeanSquare(const std::vector<float>& values) {
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / values.size();
}

// The element of a view that lies in `matrix`, which starts at `origin` on the device.
double At(const HostMatrix& matrix, const void* origin, const View& view, int64_t offset, int row,
          int col) {
  const int64_t start = view.floats() - static_cast<const float*>(origin);
  return matrix.values[start + offset + view.Index(row, col)];
}

struct RoundedMatrix {
  std::vector<float> errors;
  std::vector<uint8_t> codes;
  std::vector<float> steps;
  std::vector<uint8_t> extras;
};

class QuantizerTest : public OpTest {
 protected:
  QuantizerOps& ops() { return *backend().quantizer_ops(); }
  DeviceMatrix Upload(const HostMatrix& values) { return {backend(), DType::kF32, values}; }

  // `place` puts the views of `args` inside three whole matrices.
  void CheckProduct(int size, void (*place)(MultiplyArgs& args)) {
    const HostMatrix left = random_.Normals(size, size, DType::kF32);
    const HostMatrix right = random_.Normals(size, size, DType::kF32);
    const HostMatrix before = random_.Normals(size, size, DType::kF32);
    const DeviceMatrix on_device[] = {Upload(before), Upload(left), Upload(right)};
    const MultiplyArgs whole = {View::Of(on_device[0].view()), View::Of(on_device[1].view()),
                                View::Of(on_device[2].view())};
    MultiplyArgs args = whole;
    place(args);
    ops().Multiply(args);

    const double roundoff = args.approximate ? 0x1p-9 : (2 * std::sqrt(size) + 8) * 0x1p-24;
    ExpectedMatrix expected(before);
    for (int64_t i = 0; i < args.count * args.out.size(); ++i) {
      const int64_t product = i / args.out.size();
      const int row = i % args.out.size() / args.out.cols;
      const int col = i % args.out.cols;
      Estimate& cell = expected.cells[args.out.floats() - whole.out.floats() +
                                      product * args.out_step + args.out.Index(row, col)];
      cell = args.accumulate ? Estimate{cell.value, roundoff * std::abs(cell.value)} : Estimate{};
      for (int k = 0; k < args.left.cols; ++k) {
        const double term =
            args.factor * At(left, whole.left.data, args.left, product * args.left_step, row, k) *
            At(right, whole.right.data, args.right, product * args.right_step, k, col);
        cell.value += term;
        cell.error += roundoff * std::abs(term);
      }
    }
    ABSL_EXPECT_OK(Compare(on_device[0].Read(), expected));
  }

  RoundedMatrix Round(const HostMatrix& weights, RoundArgs args) {
    const DeviceMatrix in = Upload(weights);
    const size_t count = weights.values.size();
    const DeviceArray<float> errors(backend(), count);
    const DeviceArray<uint8_t> codes(backend(), count);
    const DeviceArray<float> steps(backend(), count / args.rounding.group_size);
    const DeviceArray<uint8_t> extras(backend(), count / args.rounding.group_size);
    args.weights = View::Of(in.view());
    args.errors = errors.data();
    args.codes = codes.data();
    args.steps = steps.data();
    args.extras = extras.data();
    ops().Run(args);
    return {errors.Read(), codes.Read(), steps.Read(), extras.Read()};
  }
};

TEST_P(QuantizerTest, MultipliesViewsOfAnyShape) {
  CheckProduct(72, [](MultiplyArgs&) {});
  // More rows than a task has, and deeper than a stretch.
  CheckProduct(264, [](MultiplyArgs& args) {
    args = {args.out.Cols(8, 8), args.left, args.right.Rows(16, 8).Transposed(), -1, true};
  });
  // A Gram matrix of an odd number of tokens.
  CheckProduct(80, [](MultiplyArgs& args) {
    args.left = args.left.Rows(0, 37).Transposed();
    args.right = args.right.Rows(0, 37);
    args.accumulate = args.approximate = true;
  });
  // The small matrices of a rotation.
  CheckProduct(40, [](MultiplyArgs& args) {
    for (View* view : {&args.out, &args.right})
      *view = View::Of({view->data, DType::kF32, 1, 1600});
    args.left = View::Of({args.left.data, DType::kF32, 1, 1});
  });
  CheckProduct(40, [](MultiplyArgs& args) {
    args = {args.out.Rows(0, 7), View::Of({args.left.data, DType::kF32, 7, 7}),
            args.right.Rows(0, 7)};
  });
}

TEST_P(QuantizerTest, MultipliesSeveralPairsAtOnce) {
  // Groups of columns, each by its block of the diagonal.
  CheckProduct(64, [](MultiplyArgs& args) {
    args = {.out = args.out.Cols(0, 16),
            .left = args.left.Cols(0, 16),
            .right = args.right.Rows(0, 16).Cols(0, 16),
            .approximate = true,
            .count = 4,
            .out_step = 16,
            .left_step = 16,
            .right_step = args.right.Index(16, 16)};
  });
  // Groups of rows, all by one matrix.
  CheckProduct(48, [](MultiplyArgs& args) {
    args = {.out = args.out.Rows(0, 16),
            .left = args.left.Rows(0, 16).Cols(0, 16),
            .right = args.right.Rows(0, 16),
            .count = 3,
            .out_step = args.out.Index(16, 0),
            .right_step = args.out.Index(16, 0)};
  });
}

TEST_P(QuantizerTest, CopiesBetweenTypesAndLayouts) {
  for (const DType from : {DType::kF32, DType::kF16, DType::kBF16}) {
    for (const DType to : {DType::kF32, DType::kF16, DType::kBF16}) {
      // Small enough for some of float16's subnormal numbers.
      const HostMatrix values = random_.Normals(9, 21, from, 1e-3F);
      const std::vector<int32_t> rows = random_.Integers(13, values.rows);
      const std::vector<float> row_scales = random_.Floats(13, 1);
      const std::vector<float> col_scales = random_.Floats(21, 1);
      const DeviceMatrix in(backend(), from, values);
      const DeviceMatrix out(backend(), to, 21, 13);
      const DeviceArray of_rows(backend(), row_scales);
      const DeviceArray of_cols(backend(), col_scales);
      const DeviceArray indices(backend(), rows);
      ops().Run(CopyArgs{View::Of(out.view()).Transposed(), View::Of(in.view()), 2, of_rows.data(),
                         of_cols.data(), indices.data()});
      HostMatrix expected(21, 13);
      for (int i = 0; i < 21 * 13; ++i) {
        const float scale = 2 * row_scales[i % 13] * col_scales[i / 13];
        expected.values[i] = RoundTo(to, scale * values[rows[i % 13]][i / 13]);
      }
      ABSL_EXPECT_OK(Compare(out.Read(), ExpectedMatrix(expected)));
    }
  }
}

TEST_P(QuantizerTest, ReducesRows) {
  const HostMatrix a = random_.Normals(70, 57, DType::kF32);
  const HostMatrix b = random_.Normals(57, 70, DType::kF32);
  const std::vector<float> scales = random_.Floats(57, 1);
  const DeviceMatrix on_device[] = {Upload(a), Upload(b), {backend(), DType::kF32, 70, 3}};
  const DeviceArray of_cols(backend(), scales);
  const DeviceArray<float> peaks(backend(), 70);
  ops().Run(DotArgs{View::Of(on_device[2].view()), View::Of(on_device[0].view()),
                    View::Of(on_device[1].view()).Transposed()});
  ops().Run(PeaksArgs{peaks.data(), View::Of(on_device[0].view()), of_cols.data()});
  ExpectedMatrix dots(70, 3);
  std::vector<float> largest(70);
  for (int row = 0; row < 70; ++row) {
    for (int col = 0; col < 57; ++col) {
      const double term = double{a[row][col]} * b[col][row];
      dots[row][col / 19].value += term;
      dots[row][col / 19].error += 0x1p-20 * std::abs(term);
      largest[row] = std::max(largest[row], std::abs(a[row][col] * scales[col]));
    }
  }
  ABSL_EXPECT_OK(Compare(on_device[2].Read(), dots));
  EXPECT_EQ(peaks.Read(), largest);
}

// Every value that a code of the group can stand for.
std::vector<double> LevelsOf(NumberFormat format, double step, int extra) {
  std::vector<double> levels;
  for (int code = 0; code < (format == kFp8 ? 256 : 16); ++code) {
    if (format == kFp8) levels.push_back(IsE4M3Nan(code) ? INFINITY : step * E4M3ToFloat(code));
    if (format == kInt4) levels.push_back(step * (code - extra));
    if (format == kMxfp4 || format == kNvfp4) levels.push_back(step * kE2M1Levels[code]);
  }
  return levels;
}

// From the group's clamped range.
void CheckStep(const Rounding& rounding, double step, int extra, double low, double high) {
  const double peak = std::max(-low, high);
  if (rounding.format == kInt4) {
    EXPECT_NEAR(step, (high - low) / 15, step * 0x1p-11);
    EXPECT_EQ(step, RoundTo(DType::kF16, step));
    EXPECT_NEAR(extra, -low / step, 0.501);
  } else if (rounding.format == kFp8) {
    EXPECT_NEAR(step, peak / 448, step * 0x1p-8);
    EXPECT_EQ(step, RoundTo(DType::kBF16, step));
  } else if (rounding.format == kMxfp4) {
    EXPECT_EQ(step, std::exp2(std::ceil(std::log2(peak / 6))));
    EXPECT_EQ(step, std::exp2(extra - 127));
  } else {
    EXPECT_NEAR(step, peak / (rounding.rule == ScaleRule::kStatic4 ? 4 : 6), step / 16);
    EXPECT_FLOAT_EQ(step, E4M3ToFloat(extra) / rounding.global_scale);
  }
}

TEST_P(QuantizerTest, RoundsEachWeightToItsNearestLevel) {
  const HostMatrix weights = random_.Normals(5, 192, DType::kF32, 0.02F);
  const std::vector<float> scales = random_.Floats(192, 0.2F, 1);
  const DeviceArray col_scales(backend(), scales);
  for (const Rounding rounding : {Rounding{kInt4, 64}, Rounding{kFp8, 192}, Rounding{kMxfp4, 32},
                                  Rounding{kNvfp4, 16, ScaleRule::kStatic6, 1e4},
                                  Rounding{kNvfp4, 16, ScaleRule::kStatic4, 1e4}}) {
    const int size = rounding.group_size;
    std::vector<Clip> limits(5 * 192 / size);
    for (Clip& clip : limits) clip = {0.8F + random_.Normal() / 20, 0.8F + random_.Normal() / 20};
    const DeviceArray clips(backend(), limits);
    const RoundedMatrix got = Round(
        weights, {.rounding = rounding, .col_scales = col_scales.data(), .clips = clips.data()});
    for (int group = 0; group < std::ssize(limits); ++group) {
      std::vector<double> values(size);
      for (int i = 0, at = group * size; i < size; ++i, ++at) {
        values[i] = double{weights.values[at]} * scales[at % 192];
      }
      const double low = std::min(std::ranges::min(values), 0.0) * limits[group].low;
      const double high = std::max(std::ranges::max(values), 0.0) * limits[group].high;
      CheckStep(rounding, got.steps[group], got.extras[group], low, high);
      const auto levels = LevelsOf(rounding.format, got.steps[group], got.extras[group]);
      for (int i = 0, at = group * size; i < size; ++i, ++at) {
        const auto distance = [x = std::clamp(values[i], low, high)](double level) {
          return std::abs(level - x);
        };
        const double level = levels.at(got.codes[at]);
        ASSERT_LE(distance(level), distance(std::ranges::min(levels, {}, distance)) + 1e-7);
        ASSERT_NEAR(got.errors[at], level / scales[at % 192] - weights.values[at], 1e-7);
      }
    }
  }
}

TEST_P(QuantizerTest, RoundsZerosToZero) {
  for (const Rounding rounding :
       {Rounding{kInt4, 32}, Rounding{kFp8, 32}, Rounding{kMxfp4, 32}, Rounding{kNvfp4, 16}}) {
    EXPECT_EQ(MeanSquare(Round(HostMatrix(2, 32), {.rounding = rounding}).errors), 0);
  }
}

// The figures are those of the rules in double precision, for a million samples.
TEST_P(QuantizerTest, Nvfp4LosesWhatItsRuleShould) {
  const HostMatrix weights = Gaussians(256, 1024);
  const auto [low, high] = std::ranges::minmax(weights.values);
  for (const auto& [rule, expected] :
       {std::pair(ScaleRule::kStatic6, 9.05e-3), std::pair(ScaleRule::kStatic4, 9.63e-3),
        std::pair(ScaleRule::kMse, 7.56e-3), std::pair(ScaleRule::kMae, 7.79e-3),
        std::pair(ScaleRule::kAbsMax, 7.98e-3)}) {
    const Rounding rounding = {kNvfp4, 16, rule, Nvfp4GlobalScale(rule, std::max(-low, high))};
    EXPECT_NEAR(MeanSquare(Round(weights, {.rounding = rounding}).errors), expected, 0.1e-3);
  }
}

TEST_P(QuantizerTest, PacksCodes) {
  const DeviceArray<uint8_t> codes(backend(), {0, 1, 2, 3, 4, 5, 6, 7,  //
                                               8, 9, 10, 11, 12, 13, 14, 15});
  const DeviceArray<uint32_t> words(backend(), 2);
  ops().Run(PackArgs{words.data(), codes.data(), 1, 16});
  EXPECT_EQ(words.Read(), (std::vector<uint32_t>{0x76543210, 0xFEDCBA98}));
  ops().Run(PackArgs{words.data(), codes.data(), 2, 8, /*transposed=*/true, /*evens_first=*/true});
  EXPECT_EQ(words.Read(), (std::vector<uint32_t>{0xEA62C840, 0xFB73D951}));
}

TEST_P(QuantizerTest, KeepsTheFirstOfTheLeastLosses) {
  const DeviceArray<float> least(backend(), 3);
  const DeviceArray<Clip> choices(backend(), 3);
  const DeviceArray<float> losses(backend(), {5, 5, 5, 4, 5, 6});
  ops().Run(
      KeepLeastArgs{least.data(), choices.data(), losses.data(), {1, 1}, 3, /*is_first=*/true});
  ops().Run(KeepLeastArgs{least.data(), choices.data(), losses.data() + 3, {2, 3}, 3});
  EXPECT_EQ(least.Read(), (std::vector<float>{4, 5, 5}));
  using ::testing::FieldsAre;
  EXPECT_THAT(choices.Read(),
              testing::ElementsAre(FieldsAre(2, 3), FieldsAre(1, 1), FieldsAre(1, 1)));
}

TEST_P(QuantizerTest, DividesByAPivot) {
  const HostMatrix root = random_.Normals(8, 32, DType::kF32);
  const HostMatrix quotient = random_.Normals(70, 8, DType::kF32);
  HostMatrix pivot(8, 8);
  HostMatrix product(70, 8);
  for (int i = 0; i < 8 * 8; ++i) {
    pivot.values[i] =
        std::inner_product(root[i / 8].begin(), root[i / 8].end(), root[i % 8].begin(), 0.0);
  }
  ExpectedMatrix expected(70, 8);
  for (int i = 0; i < 70 * 8; ++i) {
    product.values[i] = std::inner_product(quotient[i / 8].begin(), quotient[i / 8].end(),
                                           pivot[i % 8].begin(), 0.0);
    expected.cells[i] = {quotient.values[i], 1e-5};
  }
  const DeviceMatrix on_device[] = {
      {backend(), DType::kF32, 70, 8}, Upload(product), Upload(pivot)};
  ops().Run(DivideArgs{View::Of(on_device[0].view()), View::Of(on_device[1].view()),
                       View::Of(on_device[2].view())});
  ABSL_EXPECT_OK(Compare(on_device[0].Read(), expected));
}

class NearestE8pTest : public QuantizerTest {
 protected:
  // Leaves the errors in `targets`.
  std::vector<uint16_t> Encode(HostMatrix& targets) {
    const DeviceMatrix on_device[] = {Upload(targets), Upload(targets)};
    const DeviceArray<uint16_t> codes(backend(), targets.rows);
    const DeviceArray patterns(backend(), std::vector(kE8pPatterns.begin(), kE8pPatterns.end()));
    ops().Run(NearestE8pArgs{View::Of(on_device[0].view()), View::Of(on_device[1].view()),
                             codes.data(), 1, patterns.data()});
    targets = on_device[1].Read();
    return codes.Read();
  }
};

TEST_P(NearestE8pTest, FindsEveryVectorOfTheCodebook) {
  HostMatrix targets(1 << 16, 8);
  std::vector<uint16_t> expected(1 << 16);
  for (int code = 0; code < 1 << 16; ++code) {
    std::ranges::copy(ReferenceE8pCodebook()[code], targets[code].begin());
    expected[code] = code;
  }
  ASSERT_EQ(MeanSquare(targets.values) * (8 << 16), 627200);
  EXPECT_TRUE(Encode(targets) == expected);
  EXPECT_EQ(MeanSquare(targets.values), 0);
}

TEST_P(NearestE8pTest, IsAsNearAsTryingAll) {
  const HostMatrix targets = random_.Normals(200, 8, DType::kF32, 1.3F);
  HostMatrix errors = targets;
  const std::vector<uint16_t> codes = Encode(errors);
  for (int row = 0; row < targets.rows; ++row) {
    EXPECT_NEAR(E8pDistance(targets[row], codes[row]), LeastE8pDistance(targets[row]), 1e-5);
    EXPECT_NEAR(errors[row][3], targets[row][3] - ReferenceE8pCodebook()[codes[row]][3], 1e-6);
  }
}

// The best scalar quantizer of two bits loses 0.118.
TEST_P(NearestE8pTest, LosesUnderATenthOfGaussianData) {
  HostMatrix errors = Gaussians(1 << 14, 8);
  Encode(errors);
  EXPECT_LT(MeanSquare(errors.values), 0.095);
}

BATON_INSTANTIATE_OP_TEST(QuantizerTest, AllBackends());
BATON_INSTANTIATE_OP_TEST(NearestE8pTest, AllBackends());

}  // namespace
}  // namespace baton
