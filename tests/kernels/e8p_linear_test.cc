// LoadWeight and Linear, for E8P weights.
#include <cmath>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "absl/status/status_matchers.h"
#include "kernels/formats/e8p_matrix.h"
#include "kernels/formats/slice.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/e8p_reference.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

// A row of the plain matrix is the same product, taken from the other end.
void AppendPlainRows(const E8pTensors& tensors, std::vector<float>& plain) {
  const int rows = tensors.outputs.size();
  const int cols = tensors.inputs.size();
  std::vector<std::vector<double>> columns(cols, std::vector<double>(rows));
  for (int row = 0; row < rows; ++row) {
    const uint16_t* codes = static_cast<const uint16_t*>(tensors.codes) + int64_t{row} * cols / 8;
    std::vector<double> weights;
    for (int i = 0; i < cols / 8; ++i) {
      const E8pVector& vector = ReferenceE8pCodebook()[codes[i]];
      weights.insert(weights.end(), vector.begin(), vector.end());
    }
    weights = ReferenceRotation(weights, tensors.inputs.odd_mix);
    for (int col = 0; col < cols; ++col) {
      columns[col][row] = weights[col] * tensors.row_scales[row] * tensors.inputs.scales[col];
    }
  }
  for (auto& column : columns) column = ReferenceRotation(column, tensors.outputs.odd_mix);
  for (int row = 0; row < rows; ++row) {
    for (const auto& column : columns) plain.push_back(column[row] * tensors.outputs.scales[row]);
  }
}

class E8pLinearTest : public OpTest {
 protected:
  // Also sets inputs_.weight.
  WeightSource MakeSource(const std::vector<int>& part_rows, int cols) {
    WeightSource source = {.cols = cols, .gated = inputs_.gated};
    inputs_.weight = HostMatrix(0, cols);
    for (const int rows : part_rows) {
      const std::vector<int32_t> codes = random_.Integers(rows * cols / 8, 1 << 16);
      E8pTensors tensors = {
          .codes = codes_.emplace_back(codes.begin(), codes.end()).data(),
          .row_scales = random_.Floats(rows, 0.2 / std::sqrt(cols), 1 / std::sqrt(cols)),
          .inputs = RandomE8pSide(cols, codes[0]),
          .outputs = RandomE8pSide(rows, codes[1])};
      for (E8pSide* side : {&tensors.inputs, &tensors.outputs}) {
        for (float& scale : side->scales) scale *= 1 + random_.Normal() / 5;
      }
      AppendPlainRows(tensors, inputs_.weight.values);
      inputs_.weight.rows += rows;
      source.parts.push_back({.rows = rows, .quantized = std::make_shared<E8pMatrix>(tensors)});
    }
    return source;
  }

  HostMatrix Run(const HostMatrix& values, const Weight& weight) {
    const DeviceMatrix in(backend(), dtype(), values);
    const DeviceArray bias(backend(), inputs_.bias);
    const DeviceMatrix scratch(backend(), dtype(), values.rows, weight.rows);
    const DeviceMatrix out(backend(), dtype(), values.rows, weight.rows / (inputs_.gated ? 2 : 1));
    backend().Linear({out.view(), in.view(), weight, bias.data(), inputs_.activation, inputs_.gated,
                      scratch.view().data});
    return out.Read();
  }

  void Check(const std::vector<int>& part_rows, int cols, const std::vector<int>& token_counts) {
    const absl::StatusOr<LoadedWeight> loaded = backend().LoadWeight(MakeSource(part_rows, cols));
    ABSL_ASSERT_OK(loaded);
    for (const int tokens : token_counts) {
      inputs_.in = random_.Normals(tokens, cols, dtype());
      // A GPU rounds the rotated inputs to float16. Products are about 1 in size, and each gets the
      // root mean square of all those errors, which is under half of the unit roundoff.
      const DType rotated = dtype() == DType::kF32 ? DType::kF32 : DType::kF16;
      inputs_.product_errors = HostMatrix(tokens, inputs_.weight.rows, 8 * UnitRoundoff(rotated));
      ABSL_EXPECT_OK(Compare(Run(inputs_.in, loaded->weight), ReferenceLinear(inputs_, dtype())))
          << tokens << " tokens, " << part_rows[0] << " x " << cols;
    }
  }

  LinearInputs inputs_;
  std::deque<std::vector<uint16_t>> codes_;
};

TEST_P(E8pLinearTest, TakesAnyNumberOfTokens) {
  Check({128}, 256, {1, 2, 8, 9, 33, 128, 129});
  // Neither side fills its last tile, and chunks are shorter than a warp.
  Check({40}, 176, {1, 70, 300});
}

TEST_P(E8pLinearTest, RotatesSidesOfEveryKind) {
  // A chunk of several warps; several chunks of a power of two; and the same with an odd part.
  for (const int size : {1024, 4096, 14336}) {
    Check({16}, size, {1, 3});
    Check({size}, 16, {1, 3});
  }
}

TEST_P(E8pLinearTest, StacksPartsThatDifferInTheirRotations) {
  inputs_.bias = random_.Floats(192 + 24 + 64, 1);
  Check({192, 24, 64}, 576, {1, 5, 40, 140});
}

TEST_P(E8pLinearTest, GatesOneHalfByTheOther) {
  inputs_.activation = Activation::kSilu;
  inputs_.gated = true;
  Check({96, 96}, 128, {1, 20, 140});
  inputs_.bias = random_.Floats(192, 1);
  Check({192}, 128, {3});
}

TEST_P(E8pLinearTest, RefusesWhatItCannotServe) {
  WeightSource source = MakeSource({32}, 64);
  const WeightPart whole = source.parts[0];
  const auto refusal = [](const char* cause) {
    return StatusIs(absl::StatusCode::kUnimplemented, HasSubstr(cause));
  };
  source.parts = {{.rows = 16, .quantized = SliceMatrix(whole.quantized, {0, 16}, {0, 64})}};
  EXPECT_THAT(backend().LoadWeight(source).status(), refusal("--tensor-parallel-size"));
  source.parts = {whole, {.rows = 32}};
  EXPECT_THAT(backend().LoadWeight(source).status(), refusal("must all be E8P"));
  source.parts = {whole};
  source.num_experts = 1;
  EXPECT_THAT(backend().LoadWeight(source).status(), refusal("experts"));
}

using E8pInvarianceTest = E8pLinearTest;

TEST_P(E8pInvarianceTest, ATokenGetsTheSameBitsInAnyBatch) {
  const absl::StatusOr<LoadedWeight> loaded = backend().LoadWeight(MakeSource({48, 32}, 1536));
  ABSL_ASSERT_OK(loaded);
  const HostMatrix in = random_.Normals(150, 1536, dtype());
  const HostMatrix together = Run(in, loaded->weight);
  for (const int32_t token : {0, 77, 149}) {
    EXPECT_EQ(Run(GatherRows(in, {token}), loaded->weight).values,
              GatherRows(together, {token}).values);
  }
}

BATON_INSTANTIATE_OP_TEST(E8pLinearTest, AllKernelChoices());
BATON_INSTANTIATE_OP_TEST(E8pInvarianceTest, InvariantBackends());

}  // namespace
}  // namespace baton
