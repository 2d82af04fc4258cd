// LoadWeight, Linear and Embed with quantized weights.
#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/named_encodings.h"
#include "kernels/formats/random_matrix.h"
#include "kernels/formats/slice.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/quantized_reference.h"
#include "tests/kernels/support/reference.h"

namespace baton {
namespace {

struct PartShape {
  std::string_view name;  // Of an encoding, or "plain".
  int rows = 0;
  bool act_order = false;
  Encoding encoding = FindEncoding(name).value_or(Encoding());
};

const std::vector<int> kTokenCounts = {1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 200, 600};
const std::vector<int> kFewTokenCounts = {1, 9, 65};

struct QuantizedCase {
  int cols = 0;
  std::vector<PartShape> parts;
  std::vector<int> token_counts = kFewTokenCounts;
  Range inputs;  // If not empty, the weight is this slice of its columns.
  bool bias = false;
  Activation activation = Activation::kNone;
  bool gated = false;
  bool float_out = false;
  bool is_table = false;

  std::string Describe() const {
    std::string text = absl::StrFormat("K %d, N", cols);
    for (const PartShape& part : parts) {
      absl::StrAppendFormat(&text, " %d %s%s", part.rows, part.name,
                            part.act_order ? " sorted" : "");
    }
    if (inputs.count > 0)
      absl::StrAppendFormat(&text, ", inputs %d+%d", inputs.first, inputs.count);
    return absl::StrFormat("%s, bias %v, activation %d, gated %v, float %v, table %v", text, bias,
                           activation, gated, float_out, is_table);
  }
};

// A loaded weight, and all that is needed to run and check it.
struct Layer {
  QuantizedCase test;
  LoadedWeight loaded;
  QuantizedReference reference;
  std::vector<float> bias;

  const Weight& weight() const { return loaded.weight; }
  int outputs() const { return weight().rows / (test.gated ? 2 : 1); }
};

// The nearest width that `encoding` can have.
int Fit(const Encoding& encoding, int cols) {
  return encoding.scale_type == ScaleType::kNested ? RoundUp(cols, kNestedBlockSize) : cols;
}

class QuantizedLinearTest : public OpTest {
 protected:
  // Batches repeat these few tokens, so that the reference's work does not grow with them.
  static constexpr int kDistinctTokens = 12;

  WeightSource MakeSource(const QuantizedCase& test) {
    const bool sliced = test.inputs.count > 0;
    WeightSource source{.cols = sliced ? test.inputs.count : test.cols,
                        .gated = test.gated,
                        .is_table = test.is_table};
    for (const PartShape& shape : test.parts) {
      WeightPart& part = source.parts.emplace_back(WeightPart{.rows = shape.rows});
      if (shape.name == "plain") {
        plain_.push_back(
            random_.Normals(shape.rows, source.cols, DType::kF32, kRandomWeightStddev));
        part.data = plain_.back().values.data();
        part.row_stride = source.cols;
        continue;
      }
      const int skipped = sliced ? 3 : 0;
      part.quantized = RandomQuantizedMatrix(shape.encoding, skipped + shape.rows, test.cols,
                                             source.parts.size(), shape.act_order);
      if (sliced) part.quantized = SliceMatrix(part.quantized, {skipped, shape.rows}, test.inputs);
    }
    return source;
  }

  Layer Load(const QuantizedCase& test) { return Load(test, MakeSource(test)); }

  Layer Load(const QuantizedCase& test, const WeightSource& source) {
    absl::StatusOr<LoadedWeight> loaded = backend().LoadWeight(source);
    CHECK_OK(loaded) << test.Describe();
    const int rows = loaded->weight.rows;
    return {test, *std::move(loaded), QuantizedReference(source, dtype()),
            random_.Floats(test.bias ? rows : 0, 1)};
  }

  DType OutType(const Layer& layer) { return layer.test.float_out ? DType::kF32 : dtype(); }

  ExpectedMatrix Expect(const Layer& layer, const ExpectedMatrix& in) {
    return ReferenceLinear({.in = ValuesOf(in),
                            .weight = layer.reference.values(),
                            .bias = layer.bias,
                            .activation = layer.test.activation,
                            .gated = layer.test.gated,
                            .product_errors = layer.reference.ProductErrors(in)},
                           OutType(layer));
  }

  // What a Linear needs on the device besides its input. Making it enqueues copies, so it is made
  // before a chain of ops begins.
  struct Call {
    DeviceArray<float> bias;
    DeviceMatrix scratch;
    DeviceMatrix out;
  };

  Call MakeCall(const Layer& layer, int tokens) {
    const bool needs_scratch = layer.test.activation != Activation::kNone;
    return {DeviceArray(backend(), layer.bias),
            DeviceMatrix(backend(), dtype(), needs_scratch ? tokens : 0, layer.weight().rows),
            DeviceMatrix(backend(), OutType(layer), tokens, layer.outputs())};
  }

  void Enqueue(const Layer& layer, const Call& call, const Matrix& in, bool in_is_prepared = false,
               const Weight& reader = {}) {
    backend().Linear({.out = call.out.view(),
                      .in = in,
                      .weight = layer.weight(),
                      .bias = call.bias.data(),
                      .activation = layer.test.activation,
                      .gated = layer.test.gated,
                      .scratch = call.scratch.view().data,
                      .reader = reader,
                      .in_is_prepared = in_is_prepared});
  }

  HostMatrix Run(const Layer& layer, const HostMatrix& in) {
    const DeviceMatrix device_in(backend(), dtype(), in);
    const Call call = MakeCall(layer, in.rows);
    Enqueue(layer, call, device_in.view());
    return call.out.Read();
  }

  // Which of the distinct tokens a batch has. It starts with one that has tight bounds.
  std::vector<int32_t> PickTokens(int count) {
    std::vector<int32_t> picks = random_.Integers(count, kDistinctTokens);
    picks[0] -= picks[0] % 2;
    return picks;
  }

  // Fails at most once, naming every token count that went wrong.
  void CheckLinear(const Layer& layer) {
    const HostMatrix tokens = RandomTokens(random_, kDistinctTokens, layer.weight().cols, dtype());
    const ExpectedMatrix expected = Expect(layer, ExpectedMatrix(tokens));
    absl::Status first_error;
    std::vector<int> wrong;
    for (const int count : layer.test.token_counts) {
      const std::vector<int32_t> picks = PickTokens(count);
      const absl::Status status =
          Compare(Run(layer, GatherRows(tokens, picks)), GatherRows(expected, picks));
      if (!status.ok()) wrong.push_back(count);
      first_error.Update(status);
    }
    if (wrong.empty()) return;
    ADD_FAILURE() << layer.test.Describe() << ": wrong at M " << absl::StrJoin(wrong, " ") << " of "
                  << absl::StrJoin(layer.test.token_counts, " ") << ": " << first_error.message();
  }

  // Reads every row, and one on either side of the table.
  void CheckEmbed(const Layer& table) {
    constexpr int kFirstToken = 100;
    std::vector<int32_t> rows = random_.Permutation(table.weight().rows + 2);
    const DeviceArray indices(backend(), rows);
    std::vector<int32_t> tokens(rows.size());
    for (int32_t& row : rows) {
      tokens[row] = kFirstToken + row - 1;
      --row;
    }
    const DeviceArray token_table(backend(), tokens);
    const DeviceMatrix out(backend(), dtype(), static_cast<int>(rows.size()), table.weight().cols);
    backend().Embed({.out = out.view(),
                     .table = table.weight(),
                     .token_table = token_table.data(),
                     .token_indices = indices.data(),
                     .first_token = kFirstToken});
    ABSL_EXPECT_OK(Compare(out.Read(), table.reference.Rows(rows))) << table.test.Describe();
  }

  void Check(const QuantizedCase& test) {
    const Layer layer = Load(test);
    CheckLinear(layer);
    if (test.is_table) CheckEmbed(layer);
  }

  // AddNorm, `up` and `down` as a decoder's MLP has them, each op knowing the next one's weight.
  void CheckChain(const QuantizedCase& up_case, const QuantizedCase& down_case) {
    const Layer up = Load(up_case);
    const Layer down = Load(down_case);
    const HostMatrix tokens = RandomTokens(random_, kDistinctTokens, up_case.cols, dtype());
    const NormInputs norm{.gain = random_.Floats(up_case.cols, 0.2F, 2), .epsilon = 1e-5F};
    const ExpectedMatrix hidden = Expect(up, ReferenceNorm(tokens, norm, dtype()));
    const ExpectedMatrix expected = Expect(down, hidden);

    const DeviceArray gain(backend(), norm.gain);
    for (const int count : {1, 17, 200}) {
      const std::vector<int32_t> picks = PickTokens(count);
      const DeviceMatrix residual(backend(), dtype(), GatherRows(tokens, picks));
      const DeviceMatrix normed(backend(), dtype(), count, up_case.cols);
      const Call up_call = MakeCall(up, count);
      const Call down_call = MakeCall(down, count);
      const auto enqueue_first_two = [&](const Weight& reader) {
        backend().AddNorm({.out = normed.view(),
                           .residual = residual.view(),
                           .gain = gain.data(),
                           .epsilon = norm.epsilon,
                           .reader = up.weight()});
        Enqueue(up, up_call, normed.view(), /*in_is_prepared=*/true, reader);
      };
      enqueue_first_two(down.weight());
      Enqueue(down, down_call, up_call.out.view(), /*in_is_prepared=*/true);
      ABSL_ASSERT_OK(Compare(down_call.out.Read(), GatherRows(expected, picks)))
          << "M " << count << ", " << up_case.Describe() << ", then " << down_case.Describe();
      enqueue_first_two(Weight());
      ABSL_ASSERT_OK(Compare(up_call.out.Read(), GatherRows(hidden, picks)))
          << "M " << count << ", AddNorm, then " << up_case.Describe();
    }
  }

 private:
  std::deque<HostMatrix> plain_;
};
BATON_INSTANTIATE_OP_TEST(QuantizedLinearTest, AllKernelChoices());

TEST_P(QuantizedLinearTest, MultipliesEveryEncodingByEveryBatch) {
  for (const auto& [name, encoding] : NamedEncodings()) {
    Check({.cols = Fit(encoding, 576), .parts = {{name, 72}}, .token_counts = kTokenCounts});
  }
}

TEST_P(QuantizedLinearTest, MultipliesEveryEncodingInEveryShape) {
  for (const auto& [name, encoding] : NamedEncodings()) {
    Check({.cols = 1536, .parts = {{name, 136}}});
    Check({.cols = 4096, .parts = {{name, 24}}});
    Check({.cols = Fit(encoding, 32), .parts = {{name, 8}}});
  }
}

TEST_P(QuantizedLinearTest, DividesALargeWeightAmongTheCores) {
  const bool is_host = backend().device().is_host;
  for (const std::string_view name : {"awq", "fp8", "q6_k"}) {
    Check({.cols = is_host ? 256 : 2048, .parts = {{name, 2056}}, .token_counts = {1, 16, 200}});
  }
  Check({.cols = 14336, .parts = {{"q4_k", is_host ? 8 : 264}}});
}

// A GPU then widens the weight instead.
TEST_P(QuantizedLinearTest, MultipliesALongPrompt) {
  Check({.cols = 256, .parts = {{"q4_k", 72}, {"q6_k", 24}}, .token_counts = {1600}});
  Check({.cols = 272,
         .parts = {{"awq", 80, true}},
         .token_counts = {1600},
         .bias = true,
         .activation = Activation::kSilu,
         .gated = true});
}

TEST_P(QuantizedLinearTest, TakesWhatImportersMakeBesideTheNamedEncodings) {
  using enum Codebook;
  const std::pair<std::string_view, Encoding> encodings[] = {
      {"4 bits, groups of 96, zero points", {kInteger, 4, 96, ScaleType::kF16, Offset::kZeroPoint}},
      {"4 bits, groups of 32, bf16", {kInteger, 4, 32, ScaleType::kBF16, Offset::kZeroPoint}},
      {"4 bits, whole rows, zero points", {kInteger, 4, 0, ScaleType::kF32, Offset::kZeroPoint}},
      {"4 bits, groups of 512", {kInteger, 4, 512, ScaleType::kF32}},
      {"8 bits, groups of 64, zero points", {kInteger, 8, 64, ScaleType::kF16, Offset::kZeroPoint}},
      {"FP8, whole rows, weights only", {kE4M3, 8, 0, ScaleType::kBF16}}};
  for (const auto& [name, encoding] : encodings) {
    Check({.cols = 592, .parts = {{.name = name, .rows = 40, .encoding = encoding}}});
  }
  // Widths that end in the middle of 32 columns.
  for (const std::string_view name : {"nvfp4", "fp8", "gptq"}) {
    Check({.cols = 16, .parts = {{name, 24}}});
    Check({.cols = 272, .parts = {{name, 24}}});
  }
}

TEST_P(QuantizedLinearTest, OneTableServesEmbedAndLogits) {
  for (const auto& [name, encoding] : NamedEncodings()) {
    Check(
        {.cols = Fit(encoding, 320), .parts = {{name, 101}}, .float_out = true, .is_table = true});
  }
}

TEST_P(QuantizedLinearTest, AddsBiasActivatesAndGates) {
  for (const std::string_view name : {"awq", "fp8", "nvfp4", "q4_k"}) {
    QuantizedCase test{.cols = 256, .parts = {{name, 104}}, .token_counts = {1, 17, 200}};
    test.bias = true;
    Check(test);
    test.activation = Activation::kGeluTanh;
    Check(test);
    test.parts = {{name, 104}, {name, 104}};
    test.gated = true;
    Check(test);
    test.parts = {{name, 176}};
    test.bias = false;
    test.activation = Activation::kSilu;
    Check(test);
  }
}

TEST_P(QuantizedLinearTest, StacksUnlikeParts) {
  const std::vector<PartShape> stacks[] = {{{"q4_k", 128}, {"q4_k", 40}, {"q6_k", 40}},
                                           {{"fp8", 64}, {"fp8", 16}, {"fp8", 16}},
                                           {{"awq", 72}, {"plain", 24}, {"fp8", 48}},
                                           {{"plain", 56}, {"q8_0", 56}},
                                           {{"q3_k", 88}, {"q5_k", 88}},
                                           {{"gptq", 40, true}, {"gptq", 24}, {"awq", 16, true}}};
  for (const std::vector<PartShape>& parts : stacks) {
    QuantizedCase test{.cols = 512, .parts = parts, .token_counts = {1, 17, 200}};
    Check(test);
    test.bias = true;
    Check(test);
    test.activation = Activation::kSilu;
    test.gated = true;
    Check(test);
  }
}

TEST_P(QuantizedLinearTest, FollowsColumnsThatAreSortedByGroup) {
  for (const std::string_view name : {"gptq", "gptq8", "awq"}) {
    Check({.cols = 576, .parts = {{name, 72, true}}, .token_counts = {1, 3, 16, 65, 200}});
  }
}

TEST_P(QuantizedLinearTest, MultipliesSlicesThatCutThroughGroups) {
  for (const std::string_view name : {"awq", "fp8", "fp8_block", "nvfp4", "q4_k", "q6_k", "q8_0"}) {
    for (const Range inputs : {Range{512, 256}, Range{192, 192}, Range{72, 328}}) {
      Check({.cols = 768, .parts = {{name, 40}}, .inputs = inputs});
    }
  }
  Check({.cols = 768, .parts = {{"gptq", 40, true}}, .inputs = {384, 384}});
  Check({.cols = 768, .parts = {{"awq", 40, true}}, .inputs = {96, 96}});
}

TEST_P(QuantizedLinearTest, PassesPreparedInputsDownAChain) {
  const std::pair<PartShape, PartShape> chains[] = {
      {{"fp8", 512}, {"fp8", 72}},   {{"fp8", 512}, {"plain", 72}},
      {{"plain", 512}, {"fp8", 72}}, {{"fp8_block", 512}, {"fp8_block", 72}},
      {{"q4_k", 512}, {"q6_k", 72}}, {{"gptq", 512, true}, {"gptq", 72, true}}};
  for (const auto& [up, down] : chains) {
    CheckChain({.cols = 256, .parts = {up}, .activation = Activation::kSilu, .gated = true},
               {.cols = 256, .parts = {down}});
  }
  CheckChain(
      {.cols = 576, .parts = {{"fp8", 144}}, .bias = true, .activation = Activation::kGeluErf},
      {.cols = 144, .parts = {{"fp8", 72}}, .bias = true});
}

TEST_P(QuantizedLinearTest, KeepsEveryEncodingPacked) {
  constexpr int kRows = 256;
  constexpr int kCols = 1024;
  for (const auto& [name, encoding] : NamedEncodings()) {
    const auto loaded = backend().LoadWeight(
        MakeSource({.cols = kCols, .parts = {{name, kRows}}, .is_table = true}));
    ABSL_ASSERT_OK(loaded);
    EXPECT_LE(loaded->size_bytes, 1.15 * BitsPerWeight(encoding, kCols) / 8 * kRows * kCols)
        << name;
  }
}

class InvariantQuantizedLinearTest : public QuantizedLinearTest {};
BATON_INSTANTIATE_OP_TEST(InvariantQuantizedLinearTest, InvariantBackends());

TEST_P(InvariantQuantizedLinearTest, RowsDependOnNeitherBatchNorThreads) {
  // A GPU would split a long sum among its cores when there are few rows.
  const int cols = GetParam().cpu_target == 0 ? 4096 : 512;
  const HostMatrix in = RandomTokens(random_, 600, cols, dtype());
  for (const std::string_view name : {"awq", "fp8", "q6_k", "q8_0"}) {
    const QuantizedCase test{.cols = cols,
                             .parts = {{name, name == "q6_k" ? 145 : 144}},
                             .activation = name == "q6_k" ? Activation::kNone : Activation::kSilu,
                             .gated = name != "q6_k",
                             .float_out = name == "q6_k"};
    Restart({1, 1, 64}, /*num_threads=*/1);
    const HostMatrix whole = Run(Load(test), in);
    Restart({1, 1, 64}, /*num_threads=*/5);
    const Layer layer = Load(test);
    for (const int count : {1, 2, 5, 17, 210}) {
      const std::vector<int32_t> rows = random_.Integers(count, in.rows);
      ABSL_EXPECT_OK(
          Compare(Run(layer, GatherRows(in, rows)), ExpectedMatrix(GatherRows(whole, rows))))
          << "M " << count << ", " << test.Describe();
    }
  }
}

class CpuQuantizedLinearTest : public QuantizedLinearTest {};
BATON_INSTANTIATE_OP_TEST(CpuQuantizedLinearTest, CpuBackends());

TEST_P(CpuQuantizedLinearTest, TakesAnySize) {
  Check({.cols = 16, .parts = {{"awq", 1}}, .bias = true});
  Check({.cols = 256,
         .parts = {{"q2_k", 35}, {"plain", 3}, {"iq4_xs", 32}},
         .inputs = {5, 131},
         .bias = true,
         .activation = Activation::kSilu,
         .gated = true});
  Check({.cols = 288, .parts = {{"gptq", 5, true}, {"plain", 33}, {"fp8", 2}}, .is_table = true});
}

TEST_P(CpuQuantizedLinearTest, TakesEveryKindOfGroupWithEveryWidthOfCode) {
  for (const int bits : {2, 3, 4, 5, 6, 8}) {
    for (const ScaleType scales : {ScaleType::kBF16, ScaleType::kNested}) {
      for (const Offset offset : {Offset::kNone, Offset::kZeroPoint, Offset::kMin}) {
        for (const int group : {16, 64}) {
          if (group == 16 && offset != Offset::kNone && bits != 2) continue;
          const std::string name = absl::StrFormat("%d bits, group %d, scales %d, offset %d", bits,
                                                   group, scales, offset);
          const Encoding encoding{Codebook::kInteger, bits, group, scales, offset};
          Check({.cols = 512,
                 .parts = {{.name = name, .rows = 24, .encoding = encoding}},
                 .token_counts = {7},
                 .is_table = true});
        }
      }
    }
  }
}

// Every weight has one code, under scales of 1.
class UniformMatrix final : public QuantizedMatrix {
 public:
  UniformMatrix(const Encoding& encoding, int rows, int cols, uint8_t code)
      : QuantizedMatrix(encoding, rows, cols), code_(code) {}

  void Unpack(Range rows, Range cols, UnpackedRows& out) const override {
    out.Resize(encoding(), rows.count, cols.count);
    std::ranges::fill(out.codes, code_);
    std::ranges::fill(out.scales, 1.0F);
    std::ranges::fill(out.block_scales, 1.0F);
    std::ranges::fill(out.offsets, 0.0F);
    std::ranges::fill(out.block_mins, 0.0F);
  }

 private:
  uint8_t code_;
};

// Random signs cancel, and would hide an overflow of the sums that are kept in 16 bits.
TEST_P(CpuQuantizedLinearTest, SumsTheLargestProductsWithoutOverflow) {
  HostMatrix in(17, 256, 127);
  std::ranges::fill(in[1], -127.0F);
  std::ranges::fill(in[2], 0.0F);
  for (const auto& [name, encoding] : NamedEncodings()) {
    if (encoding.codebook == Codebook::kE4M3) continue;
    WeightSource source{.cols = in.cols};
    for (const int code : {0, (1 << (encoding.bits - 1)) - 1, (1 << encoding.bits) - 1}) {
      source.parts.push_back(
          {.rows = 1, .quantized = std::make_shared<UniformMatrix>(encoding, 1, in.cols, code)});
    }
    const Layer layer = Load({.parts = {{name, 3}}}, source);
    ABSL_EXPECT_OK(Compare(Run(layer, in), Expect(layer, ExpectedMatrix(in)))) << name;
  }
}

// So shards differ from one worker only in the order of a float sum.
TEST_P(CpuQuantizedLinearTest, RoundsInputsAlikeInASliceAndInTheWhole) {
  const HostMatrix in = RandomTokens(random_, kDistinctTokens, 256, dtype());
  HostMatrix padded(in.rows, 768);
  for (int row = 0; row < in.rows; ++row) std::ranges::copy(in[row], &padded[row][256]);
  for (const std::string_view name : {"awq", "w8a16", "nvfp4", "q4_k"}) {
    QuantizedCase test{.cols = 768, .parts = {{name, 40}}, .inputs = {0, 768}};
    const HostMatrix whole = Run(Load(test), padded);
    test.inputs = {256, 256};
    ABSL_EXPECT_OK(Compare(Run(Load(test), in), ExpectedMatrix(whole))) << name;
  }
}

TEST_P(CpuQuantizedLinearTest, RefusesWhatItWouldMisread) {
  const auto refusal = [](const char* cause) {
    return absl_testing::StatusIs(absl::StatusCode::kInvalidArgument, testing::HasSubstr(cause));
  };
  WeightSource source = MakeSource({.cols = 64, .parts = {{"q4_0", 8}}});
  source.cols = 96;
  EXPECT_THAT(backend().LoadWeight(source).status(), refusal("8 by 64 does not fit"));
  source = MakeSource({.cols = 96, .parts = {{.rows = 8, .encoding = {.group_size = 48}}}});
  EXPECT_THAT(backend().LoadWeight(source).status(), refusal("groups of 48"));
}

}  // namespace
}  // namespace baton
