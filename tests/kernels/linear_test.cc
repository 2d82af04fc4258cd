// LoadWeight and Linear.
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

struct PartShape {
  int rows = 0;
  DType dtype = DType::kBF16;
  PartLayout layout = PartLayout::kPlain;
};

struct LinearCase {
  std::vector<int> row_counts;  // Of the input; each is a run with the same weight.
  int cols = 0;
  std::vector<PartShape> parts;
  bool bias = false;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool float_out = false;
  float in_stddev = 2;  // The products' too.
  float softcap = 0;
};

class LinearTest : public OpTest {
 protected:
  HostMatrix Run(const LinearInputs& inputs, const Weight& weight, DType out_dtype,
                 float softcap = 0) {
    const int rows = inputs.in.rows;
    const bool needs_scratch = inputs.activation != Activation::kNone;
    const DeviceMatrix in(backend(), dtype(), inputs.in);
    const DeviceArray bias(backend(), inputs.bias);
    const DeviceMatrix scratch(backend(), dtype(), needs_scratch ? rows : 0, weight.rows);
    const DeviceMatrix out(backend(), out_dtype, rows, weight.rows / (inputs.gated ? 2 : 1));
    backend().Linear({.out = out.view(),
                      .in = in.view(),
                      .weight = weight,
                      .bias = bias.data(),
                      .activation = inputs.activation,
                      .gated = inputs.gated,
                      .scratch = scratch.view().data,
                      .softcap = softcap});
    return out.Read();
  }

  void Check(const LinearCase& test) {
    std::vector<HostPart> parts;
    parts.reserve(test.parts.size());
    for (const PartShape& part : test.parts) {
      parts.push_back({random_.Normals(part.rows, test.cols, part.dtype, 1 / std::sqrt(test.cols)),
                       part.dtype, part.layout});
    }
    const LoadedWeight loaded = LoadParts(backend(), parts, test.gated);
    LinearInputs inputs{
        .weight = StackParts(backend(), parts), .activation = test.activation, .gated = test.gated};
    ASSERT_EQ(loaded.weight.rows, inputs.weight.rows);
    ASSERT_EQ(loaded.weight.cols, test.cols);
    inputs.bias = random_.Floats(test.bias ? inputs.weight.rows : 0, 1);

    const DType out_dtype = test.float_out ? DType::kF32 : dtype();
    for (const int rows : test.row_counts) {
      inputs.in = random_.Normals(rows, test.cols, dtype(), test.in_stddev);
      ExpectedMatrix expected = ReferenceLinear(inputs, out_dtype);
      if (test.softcap != 0) CapSoftly(expected, test.softcap);
      ABSL_EXPECT_OK(Compare(Run(inputs, loaded.weight, out_dtype, test.softcap), expected))
          << absl::StrFormat("M %d, N %d, K %d, %s layout %d, bias %v, activation %d, gated %v",
                             rows, inputs.weight.rows, test.cols, NameOf(parts[0].dtype),
                             parts[0].layout, test.bias, test.activation, test.gated);
    }
  }

  // A weight's values, read as an embedding table.
  HostMatrix ReadBack(const Weight& weight) {
    std::vector<int32_t> rows(weight.rows);
    std::iota(rows.begin(), rows.end(), 0);
    const DeviceArray indices(backend(), rows);
    const DeviceMatrix out(backend(), dtype(), weight.rows, weight.cols);
    backend().Embed({.out = out.view(),
                     .table = weight,
                     .token_table = indices.data(),
                     .token_indices = indices.data()});
    return out.Read();
  }
};
BATON_INSTANTIATE_OP_TEST(LinearTest, AllKernelChoices());

const std::vector<int> kRowCounts = {1, 2, 7, 8, 9, 16, 17, 33, 130, 300};
const std::vector<int> kFewRowCounts = {1, 3, 8, 33};
constexpr Activation kActivations[] = {Activation::kSilu, Activation::kGeluTanh,
                                       Activation::kGeluErf, Activation::kRelu};

TEST_P(LinearTest, MultipliesEveryShape) {
  Check({.row_counts = kRowCounts, .cols = 64, .parts = {{1096}}});
  Check({.row_counts = kRowCounts, .cols = 576, .parts = {{200}}});
  Check({.row_counts = kRowCounts, .cols = 960, .parts = {{128}}});
  Check({.row_counts = kRowCounts, .cols = 4096, .parts = {{40}}});
  Check({.row_counts = kRowCounts, .cols = 8, .parts = {{8}}});
  Check({.row_counts = {1, 4, 16}, .cols = 14344, .parts = {{24}}});
  Check({.row_counts = {1, 4, 16}, .cols = 264, .parts = {{6152}}});
  Check({.row_counts = {1000}, .cols = 72, .parts = {{520}}});
}

TEST_P(LinearTest, MultipliesEveryWeightTypeBySmallBatches) {
  for (const DType type : {DType::kBF16, DType::kF16, DType::kF32}) {
    Check({.row_counts = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16},
           .cols = 328,
           .parts = {{72, type}}});
  }
}

TEST_P(LinearTest, WritesFloatLogitsOfOddWidth) {
  Check({.row_counts = kRowCounts, .cols = 64, .parts = {{1001}}, .float_out = true});
  Check({.row_counts = kFewRowCounts, .cols = 576, .parts = {{1001}}, .float_out = true});
  Check({.row_counts = {1, 3}, .cols = 64, .parts = {{50257}}, .float_out = true});
}

TEST_P(LinearTest, CapsLogits) {
  for (const float stddev : {0.1F, 30.0F, 3000.0F}) {
    Check({.row_counts = kFewRowCounts,
           .cols = 64,
           .parts = {{1001}},
           .float_out = true,
           .in_stddev = stddev,
           .softcap = 30});
  }
}

TEST_P(LinearTest, AddsBias) {
  Check({.row_counts = kRowCounts, .cols = 136, .parts = {{200}}, .bias = true});
}

TEST_P(LinearTest, AppliesEveryActivation) {
  for (const Activation activation : kActivations) {
    for (const bool bias : {false, true}) {
      Check({.row_counts = kFewRowCounts,
             .cols = 64,
             .parts = {{104}},
             .bias = bias,
             .activation = activation});
    }
    // Far enough out that exp overflows.
    Check({.row_counts = {1, 33},
           .cols = 64,
           .parts = {{104}},
           .activation = activation,
           .in_stddev = 100});
  }
}

TEST_P(LinearTest, GatesWithEveryActivation) {
  for (const Activation activation : kActivations) {
    for (const bool bias : {false, true}) {
      Check({.row_counts = kFewRowCounts,
             .cols = 64,
             .parts = {{104}, {104}},
             .bias = bias,
             .activation = activation,
             .gated = true});
    }
  }
  Check({.row_counts = kRowCounts,
         .cols = 576,
         .parts = {{176}},
         .activation = Activation::kSilu,
         .gated = true});
}

TEST_P(LinearTest, LoadsEveryLayoutOfEveryType) {
  for (const DType type : {DType::kBF16, DType::kF16, DType::kF32}) {
    for (const PartLayout layout :
         {PartLayout::kTransposed, PartLayout::kStrided, PartLayout::kUnaligned}) {
      Check({.row_counts = {3}, .cols = 200, .parts = {{72, type, layout}}});
    }
  }
}

TEST_P(LinearTest, StacksUnlikeParts) {
  const std::vector<PartShape> parts = {{45, DType::kF16, PartLayout::kTransposed},
                                        {3, DType::kF32, PartLayout::kUnaligned},
                                        {64, DType::kBF16, PartLayout::kStrided}};
  Check({.row_counts = {1, 17}, .cols = 136, .parts = {{96}, {24}, {24}}, .bias = true});
  Check({.row_counts = {1, 17}, .cols = 136, .parts = parts});
  Check({.row_counts = {1, 17},
         .cols = 136,
         .parts = parts,
         .activation = Activation::kSilu,
         .gated = true});
}

TEST_P(LinearTest, RandomPartsFollowTheirSeeds) {
  constexpr int kRows = 104;
  constexpr int kCols = 576;
  const auto load = [&](uint64_t second_seed) {
    return backend().LoadWeight(
        {.parts = {{.rows = kRows, .random_seed = 1}, {.rows = kRows, .random_seed = second_seed}},
         .cols = kCols});
  };
  const absl::StatusOr<LoadedWeight> loaded = load(2);
  const absl::StatusOr<LoadedWeight> same = load(2);
  const absl::StatusOr<LoadedWeight> other = load(3);
  ABSL_ASSERT_OK(loaded);
  ABSL_ASSERT_OK(same);
  ABSL_ASSERT_OK(other);
  EXPECT_EQ(loaded->weight.dtype, GetParam().dtype);

  const HostMatrix weight = ReadBack(loaded->weight);
  ABSL_EXPECT_OK(Compare(ReadBack(same->weight), ExpectedMatrix(weight)));
  EXPECT_FALSE(ReadBack(other->weight).values == weight.values);

  // Of 120,000 values, the mean and the deviation each stray by about 0.3% of the deviation.
  const std::vector<float>& values = weight.values;
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / values.size();
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  EXPECT_NEAR(mean, 0, 0.02 * kRandomWeightStddev);
  EXPECT_NEAR(std::sqrt(squares / values.size()), kRandomWeightStddev, 0.02 * kRandomWeightStddev);

  const LinearInputs inputs{.in = random_.Normals(9, kCols, dtype()), .weight = weight};
  ABSL_EXPECT_OK(Compare(Run(inputs, loaded->weight, dtype()), ReferenceLinear(inputs, dtype())));
}

class OddLinearTest : public LinearTest {};
BATON_INSTANTIATE_OP_TEST(OddLinearTest, CpuBackends());

TEST_P(OddLinearTest, TakesAnySize) {
  Check({.row_counts = {1, 5, 30}, .cols = 1, .parts = {{1}}, .bias = true});
  Check({.row_counts = {1, 5, 30},
         .cols = 259,
         .parts = {{35}, {35}},
         .bias = true,
         .activation = Activation::kSilu,
         .gated = true});
}

class InvariantLinearTest : public LinearTest {};
BATON_INSTANTIATE_OP_TEST(InvariantLinearTest, InvariantBackends());

TEST_P(InvariantLinearTest, RowsDependOnNeitherBatchNorThreads) {
  // A GPU would split a long sum among its cores when there are few rows.
  const int cols = GetParam().cpu_target == 0 ? 8192 : 600;
  const std::vector<HostPart> parts = {
      {random_.Normals(400, cols, DType::kBF16, 0.1F), DType::kBF16}};
  const HostMatrix in = random_.Normals(600, cols, dtype(), 0.1F);
  for (const bool logits : {false, true}) {
    const auto run = [&](const HostMatrix& rows, int num_threads) {
      Restart({1, 1, 64}, num_threads);
      const LoadedWeight loaded = LoadParts(backend(), parts, /*gated=*/!logits);
      if (logits) return Run({.in = rows}, loaded.weight, DType::kF32);
      return Run({.in = rows, .activation = Activation::kSilu, .gated = true}, loaded.weight,
                 dtype());
    };
    const HostMatrix whole = run(in, 1);
    for (const int count : {1, 2, 5, 17, 210}) {
      const std::vector<int32_t> rows = random_.Integers(count, in.rows);
      ABSL_EXPECT_OK(
          Compare(run(GatherRows(in, rows), 16), ExpectedMatrix(GatherRows(whole, rows))))
          << count << " rows";
    }
  }
}

}  // namespace
}  // namespace baton
