// Each importer decodes what its producer's package wrote as that package does, and refuses what it
// cannot be sure of. make_fixtures.py says where the files come from.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/formats/decode.h"
#include "kernels/formats/named_encodings.h"
#include "proto/json.h"
#include "tests/support/safetensors_file.h"
#include "tests/support/temp_dir.h"
#include "worker/checkpoint/checkpoint.h"
#include "worker/checkpoint/files.h"
#include "worker/checkpoint/safetensors_folder.h"

namespace baton {
namespace {

using ::absl_testing::IsOk;
using ::testing::AllOf;
using ::testing::FloatEq;
using ::testing::HasSubstr;
using ::testing::Pointwise;

constexpr std::string_view kModule = "model.layers.0.mlp.down_proj";

// A copy of a fixture that a test may edit before it loads it.
class Fixture {
 public:
  explicit Fixture(std::string_view name) {
    const std::filesystem::path folder = std::filesystem::path(BATON_FIXTURES) / name;
    const SafetensorsFolder files = SafetensorsFolder::Open(folder).value();
    for (const auto& [tensor_name, tensor] : files.tensors()) {
      if (tensor_name == "expected") continue;
      tensors[tensor_name.substr(kModule.size() + 1)] = {tensor.dtype, tensor.shape,
                                                         std::string(tensor.bytes)};
    }
    const StoredTensor& values = *files.Find("expected");
    shape = {static_cast<int>(values.shape[0]), static_cast<int>(values.shape[1])};
    expected.resize(values.bytes.size() / sizeof(float));
    std::memcpy(expected.data(), values.bytes.data(), values.bytes.size());
    for (const auto& entry : std::filesystem::directory_iterator(folder)) {
      if (entry.path().extension() != ".json") continue;
      configs[entry.path().filename()] = ParseJson(*ReadOptionalText(entry).value(), name).value();
    }
    if (name.starts_with("plain")) options.quantization = "fp8";
  }

  Json& config() { return configs["config.json"]["quantization_config"]; }

  // Merges `patch` into the quantization_config.
  void Patch(std::string_view patch) { config().merge_patch(ParseJson(patch, "patch").value()); }

  // Overwrites a tensor's last bytes.
  void EndWith(const std::string& suffix, std::string_view bytes) {
    std::string& data = tensors.at(suffix).bytes;
    data.replace(data.size() - bytes.size(), bytes.size(), bytes);
  }

  absl::StatusOr<WeightPart> Load() {
    dir_ = std::make_unique<TempDir>();
    // As Notepad saves them.
    for (const auto& [name, json] : configs)
      dir_->Write(name, "\xEF\xBB\xBF" + DumpJson(json) + "\r\n");
    Json header = Json::object();
    std::string data;
    for (const auto& [suffix, tensor] : tensors) {
      const std::string name =
          suffix.starts_with("model.") ? suffix : absl::StrCat(kModule, ".", suffix);
      header[name] = {{"dtype", tensor.dtype},
                      {"shape", tensor.shape},
                      {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
      data += tensor.bytes;
    }
    // An odd length leaves the tensors misaligned.
    std::string text = DumpJson(header);
    text.resize(text.size() | 1, ' ');
    dir_->Write("model.safetensors", RawSafetensorsFile(text, data));
    ABSL_ASSIGN_OR_RETURN(checkpoint, OpenCheckpoint(dir_->path(), options));
    return checkpoint->GetMatrix(kModule, shape);
  }

  std::vector<float> Values() { return Dequantize(*Load().value().quantized, shape.cols); }
  std::string Error() { return std::string(Load().status().message()); }

  struct Tensor {
    std::string dtype;
    std::vector<int64_t> shape;
    std::string bytes;
  };
  std::map<std::string, Tensor> tensors;  // By suffix, or by a whole name.
  std::map<std::string, Json> configs;    // By file name.
  MatrixShape shape;
  CheckpointOptions options;
  std::vector<float> expected;
  std::unique_ptr<Checkpoint> checkpoint;

 private:
  std::unique_ptr<TempDir> dir_;
};

std::vector<std::string> FixtureNames() {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(BATON_FIXTURES)) {
    names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

class ProducerTest : public testing::TestWithParam<std::string> {};

INSTANTIATE_TEST_SUITE_P(Fixtures, ProducerTest, testing::ValuesIn(FixtureNames()),
                         [](const auto& test) {
                           return absl::StrReplaceAll(test.param, {{"-", "_"}});
                         });

TEST_P(ProducerTest, DecodesAsItsProducerDoes) {
  Fixture fixture(GetParam());
  const auto part = fixture.Load();
  ASSERT_THAT(part, IsOk());
  EXPECT_TRUE(fixture.checkpoint->HasMatrix(kModule));
  const std::vector<float> values = Dequantize(*part->quantized, fixture.shape.cols);
  if (part->quantized->encoding().scale_type == ScaleType::kE4M3) {
    // NVFP4 has three factors, which each producer multiplies in an order of its own.
    EXPECT_THAT(values, Pointwise(FloatEq(), fixture.expected));
  } else {
    EXPECT_EQ(values, fixture.expected);
  }
}

TEST_P(ProducerTest, UnpacksStripsOfAnySlice) {
  Fixture fixture(GetParam());
  const WeightPart part = fixture.Load().value();
  const int width = fixture.shape.cols;
  const std::vector<float> whole = Dequantize(*part.quantized, width);
  const Range rows = {3, part.rows - 4};
  for (const Range cols : {Range{0, width}, Range{width / 2, width / 2}, Range{width - 9, 7}}) {
    const auto slice = Slice(part, width, rows, cols).quantized;
    UnpackedRows strip;
    slice->Unpack({0, rows.count}, {0, slice->cols()}, strip);
    std::vector<float> values(strip.codes.size());
    Decode(slice->encoding(), strip, values);
    int num_inputs = 0;
    for (int col = 0; col < slice->cols(); ++col) {
      const int input = slice->input_columns().empty() ? col : slice->input_columns()[col];
      if (input < 0) continue;
      ++num_inputs;
      for (int row = 0; row < rows.count; ++row) {
        ASSERT_EQ(values[row * slice->cols() + col],
                  whole[(rows.first + row) * width + cols.first + input]);
      }
    }
    EXPECT_EQ(num_inputs, cols.count);
  }
}

TEST_P(ProducerTest, NamesATensorThatIsMissingOrMisshapen) {
  for (const auto& [suffix, tensor] : Fixture(GetParam()).tensors) {
    const bool is_read = !suffix.starts_with("input_") &&
                         !(GetParam().ends_with("mxfp4") && suffix.ends_with("amax"));
    if (!is_read) continue;
    Fixture fixture(GetParam());
    auto& doubled = fixture.tensors[suffix];
    doubled.shape.insert(doubled.shape.begin(), 2);
    doubled.bytes += tensor.bytes;
    EXPECT_THAT(fixture.Error(), HasSubstr(absl::StrCat(kModule, ".", suffix, " has shape")));

    fixture.tensors.erase(suffix);
    if (suffix != "g_idx" || GetParam().ends_with("act-order")) {
      EXPECT_THAT(fixture.Error(), HasSubstr(absl::StrCat("no tensor ", kModule))) << suffix;
    }
  }
  for (const MatrixShape growth : {MatrixShape{8, 0}, MatrixShape{0, 32}}) {
    Fixture fixture(GetParam());
    fixture.shape.rows += growth.rows;
    fixture.shape.cols += growth.cols;
    EXPECT_THAT(fixture.Error(), AllOf(HasSubstr(kModule), HasSubstr("calls for")));
  }
}

TEST_P(ProducerTest, DummyWeightsFollowTheConfiguration) {
  Fixture fixture(GetParam());
  if (fixture.configs.empty()) fixture.configs["config.json"] = Json::object();
  const auto real = fixture.Load().value().quantized;
  Encoding encoding = real->encoding();
  const bool act_order = !real->input_columns().empty();
  fixture.options.dummy = true;
  const auto dummy = fixture.Load().value().quantized;
  // Only a tensor says what kind of float the scales of integers are.
  if (encoding.codebook == Codebook::kInteger) encoding.scale_type = dummy->encoding().scale_type;
  EXPECT_EQ(dummy->encoding(), encoding);
  EXPECT_EQ(!dummy->input_columns().empty(), act_order);
}

TEST(ImportersTest, RefusesSchemesThatItDoesNotKnow) {
  struct Case {
    std::string_view fixture;
    std::string patch;
    std::string_view error;
  };
  const auto weights = [](std::string_view fields) {
    return absl::StrCat(R"({"config_groups": {"group_0": {"weights": )", fields, "}}}");
  };
  const Case cases[] = {
      {"awq", R"({"version": "gemv"})", R"(version "gemv" is not supported)"},
      {"awq", R"({"bits": 8})", "bits 8 is not supported"},
      {"awq", R"({"zero_point": false})", "zero_point false is not supported"},
      {"awq", R"({"group_size": 16})", "group_size 16 is not supported"},
      {"awq", R"({"group_size": 96})", "scales has shape [3, 32]"},
      {"gptq-4", R"({"bits": 3})", "bits 3 is not supported"},
      {"gptq-4", R"({"bits": 8})", "qweight has shape"},
      {"gptq-4", R"({"checkpoint_format": "marlin"})", R"("marlin" is not supported)"},
      {"gptq-4", R"({"is_marlin_format": true})", "is_marlin_format true is not supported"},
      {"gptq-4", R"({"format": "gptq_v2"})", "format contradicts checkpoint_format"},
      {"gptq-4", R"({"format": null, "checkpoint_format": "gptq_v2"})", "qzeros does not hold"},
      {"gptq-4", R"({"dynamic": {"-:.*down": {}}})", "has no scheme for it"},
      {"gptq-4", R"({"dynamic": {"(": {}}})", "bad regular expression"},
      {"gptq-4-asymmetric", R"({"sym": true})", "qzeros does not hold"},
      {"gptq-4-asymmetric", R"({"meta": null})", "qzeros has a zero point of 0"},
      {"compressed-tensors-w4a16", weights(R"({"num_bits": 3})"), "num_bits 3 is not supported"},
      {"compressed-tensors-w4a16", weights(R"({"actorder": "group"})"), "weight_g_idx"},
      {"compressed-tensors-w4a16", R"({"ignore": ["re:.*_proj$"]})", "has no scheme for it"},
      {"compressed-tensors-w4a16", R"({"config_groups": {"group_0": {"format": "marlin-24"}}})",
       R"("marlin-24" is not supported)"},
      {"compressed-tensors-w4a16-asymmetric", weights(R"({"symmetric": true})"),
       "weight_zero_point is not supported"},
      {"compressed-tensors-fp8-channel", weights(R"({"strategy": "tensor"})"), "scale has shape"},
      {"compressed-tensors-fp8-channel", weights(R"({"strategy": "token"})"), "is not supported"},
      {"compressed-tensors-nvfp4", weights(R"({"group_size": 64})"), "NVFP4 has 16"},
      {"transformers-fp8-block", R"({"fmt": "e5m2"})", R"("e5m2" is not supported)"},
      {"transformers-fp8-block", R"({"weight_block_size": [8]})", "[8] is not supported"},
      {"modelopt-nvfp4", R"({"quant_algo": "NVFP4_AWQ"})", R"("NVFP4_AWQ" is not supported)"},
      {"modelopt-nvfp4", R"({"quant_algo": "FP8"})", "weight has type U8"},
      {"fouroversix-mse", R"({"dtype": "if4"})", R"("if4" is not supported)"},
      {"fouroversix-mse", R"({"scale_rule": "best"})", R"("best" is not supported)"},
  };
  for (const auto& [name, patch, error] : cases) {
    Fixture fixture(name);
    fixture.Patch(patch);
    EXPECT_THAT(fixture.Error(), AllOf(HasSubstr(kModule), HasSubstr(error))) << patch;
  }
}

TEST(ImportersTest, RefusesWhatChangesTheWholeModel) {
  const std::string_view cases[][3] = {
      {"awq", R"({"quant_method": "bitsandbytes"})", R"("bitsandbytes" is not supported; use)"},
      {"awq", R"({"quant_method": null})", "quant_method is missing"},
      {"gptq-4", R"({"rotation": "hadamard"})", "rotation"},
      {"compressed-tensors-w4a16", R"({"transform_config": {"a": 1}})", "transform_config"},
      {"compressed-tensors-w4a16", R"({"sparsity_config": {"format": "sparse-bitmask"}})",
       "sparse"},
  };
  for (const auto& [name, patch, error] : cases) {
    Fixture fixture(name);
    fixture.Patch(patch);
    EXPECT_THAT(fixture.Error(), AllOf(HasSubstr("config.json"), HasSubstr(error)));
  }
}

TEST(ImportersTest, RefusesDamagedNumbers) {
  using namespace std::string_view_literals;
  const std::string_view cases[][4] = {
      {"awq", "scales", "\x00\x7C"sv, "holds NaN or infinity"},
      {"compressed-tensors-w4a16", "weight_scale", "\xC0\xFF", "holds NaN or infinity"},
      {"compressed-tensors-fp8-channel", "weight", "\xFF", "holds NaN or infinity"},
      {"compressed-tensors-mxfp4", "weight_scale", "\xFF", "holds NaN or infinity"},
      {"compressed-tensors-nvfp4", "weight_scale", "\x7F", "holds NaN or infinity"},
      {"transformers-fp8-block", "weight_scale_inv", "\xC0\x7F", "holds NaN or infinity"},
      {"plain-float16", "weight", "\x7E", "holds NaN or infinity"},
      {"modelopt-nvfp4", "weight_scale", "\xB8", "has a negative scale"},
      {"modelopt-nvfp4", "weight_scale_2", "\xC0\x7F", "is nan"},
      {"compressed-tensors-nvfp4", "weight_global_scale", "\0\0\0\0"sv, "is zero"},
      {"compressed-tensors-w4a16-byte-zeros", "weight_zero_point", "\x08", "has a value beyond 4"},
      {"compressed-tensors-w4a16", "weight_shape", "\x01", "says [18, "},
      {"fouroversix-mse", "quantized_weight_metadata", "\x01", "is [130, 80, 256, 128, 1, "},
      {"gptq-4", "g_idx", "\x03\0\0\0"sv, "puts column 95 in group 3"},
      {"gptq-4", "g_idx", "\xFF\xFF\xFF\xFF", "puts column 95 in group -1"},
      {"gptq-4", "g_idx", "\0\0\0\0"sv, "puts more than 32 columns in group 0"},
  };
  for (const auto& [name, suffix, bytes, error] : cases) {
    Fixture fixture(name);
    fixture.EndWith(std::string(suffix), bytes);
    EXPECT_THAT(fixture.Error(), HasSubstr(absl::StrCat(kModule, ".", suffix, " ", error)));
  }
}

TEST(ImportersTest, FindsOneNanInALargeTensor) {
  Fixture fixture("ml-dtypes-e4m3");
  fixture.shape = {.rows = 1300, .cols = 4096};
  fixture.tensors["weight"] = {"F8_E4M3", {1300, 4096}, std::string(size_t{1300} * 4096, '\xFE')};
  EXPECT_THAT(fixture.Load(), IsOk());
  fixture.tensors["weight"].bytes[3'000'001] = '\x7F';
  EXPECT_THAT(fixture.Error(), HasSubstr("weight holds NaN"));
}

TEST(ImportersTest, RefusesOnlyTheExtraTensorsThatCouldMatter) {
  const Fixture::Tensor scalar = {"F32", {}, "1234"};
  Fixture fixture("modelopt-nvfp4");
  fixture.tensors["k_scale"] = scalar;
  EXPECT_THAT(fixture.Load(), IsOk());
  fixture.tensors["pre_quant_scale"] = scalar;
  EXPECT_THAT(fixture.Error(), HasSubstr("down_proj.pre_quant_scale is not supported"));

  Fixture awq("awq");
  awq.tensors["model.layers.0.mlp.act.scales"] = scalar;
  EXPECT_THAT(awq.Error(), HasSubstr("mlp.act.scales scales an activation function"));

  Fixture plain("plain-float32");
  plain.tensors["weight_scale"] = scalar;
  EXPECT_THAT(plain.Error(), HasSubstr("down_proj.weight_scale is not supported"));
}

TEST(ImportersTest, QuantizedTensorsNeedAConfiguration) {
  Fixture fixture("awq");
  fixture.configs.clear();
  EXPECT_THAT(fixture.Error(), HasSubstr("qweight has type I32, but config.json has no quant"));
  fixture.configs["quant_config.json"] = {{"w_bit", 4}, {"q_group_size", 32}, {"version", "GEMM"}};
  EXPECT_EQ(fixture.Values(), fixture.expected);
}

TEST(ImportersTest, GptqsTwoConfigurationsMustAgree) {
  Fixture fixture("gptq-8-v2-asymmetric");
  fixture.configs["quantize_config.json"] = fixture.config();
  fixture.Patch(R"({"format": null, "checkpoint_format": null})");
  EXPECT_EQ(fixture.Values(), fixture.expected);
  fixture.Patch(R"({"checkpoint_format": "gptq"})");
  EXPECT_THAT(fixture.Error(), HasSubstr("checkpoint_format contradicts config.json"));
}

TEST(ImportersTest, AModuleTakesTheSchemeOfItsMostSpecificTarget) {
  Fixture fixture("compressed-tensors-w4a16");
  Json& groups = fixture.config()["config_groups"];
  const auto add = [&groups](const std::string& name, std::string_view target, int bits) {
    Json group = groups["group_0"];
    group["targets"] = {target};
    group["weights"]["num_bits"] = bits;
    groups[name] = group;
  };
  add("elsewhere", "re:mlp", 8);  // A pattern must match from the start.
  EXPECT_EQ(fixture.Values(), fixture.expected);
  add("pattern", "re:.*down_proj", 8);
  EXPECT_THAT(fixture.Error(), HasSubstr("weight_packed has shape"));
  add("name", kModule, 4);
  EXPECT_EQ(fixture.Values(), fixture.expected);

  Fixture modelopt("modelopt-nvfp4");
  modelopt.Patch(R"({"quant_algo": "MIXED_PRECISION"})");
  EXPECT_THAT(modelopt.Error(), HasSubstr("has no scheme for it"));
  modelopt.config()["quantized_layers"][kModule] = {{"quant_algo", "NVFP4"}};
  EXPECT_THAT(modelopt.Values(), Pointwise(FloatEq(), modelopt.expected));
}

TEST(QuantizationFlagTest, MustAgreeWithTheFiles) {
  const std::string_view cases[][3] = {
      {"awq", "awq", ""},
      {"awq", "awq_marlin", ""},
      {"gptq-4", "gptq_marlin", ""},
      {"compressed-tensors-fp8-channel", "compressed-tensors", ""},
      {"compressed-tensors-fp8-channel", "fp8", ""},
      {"modelopt-nvfp4", "modelopt_fp4", ""},
      {"modelopt-nvfp4", "nvfp4", ""},
      {"modelopt-nvfp4", "mxfp4", "down_proj.weight is not mxfp4"},
      {"awq", "fp8", "down_proj.qweight is not fp8"},
      {"awq", "gptq", "gptq disagrees with the checkpoint, which is awq"},
      {"plain-float32", "awq", "only fp8 can be made while loading"},
  };
  for (const auto& [name, flag, error] : cases) {
    Fixture fixture(name);
    fixture.options.quantization = flag;
    EXPECT_EQ(fixture.Load().ok(), error.empty()) << flag;
    EXPECT_THAT(fixture.Error(), HasSubstr(error));
  }
}

TEST(QuantizationFlagTest, Fp8RoundsRowsOfZerosAndTransposedMatricesButNoTable) {
  Fixture fixture("plain-float32");
  EXPECT_TRUE(fixture.Load()->quantized->encoding().fp8_inputs);
  EXPECT_EQ(fixture.checkpoint->GetMatrix(kModule, {8, 48, false, true})->quantized, nullptr);

  Fixture::Tensor& weight = fixture.tensors["weight"];
  const std::string original = weight.bytes;
  for (size_t i = 0; i < fixture.expected.size(); ++i) {
    weight.bytes.replace((i % 48 * 8 + i / 48) * 4, 4,
                         i < 48 ? std::string(4, 0) : original.substr(i * 4, 4));
  }
  weight.shape = {48, 8};
  fixture.shape.transposed = true;
  std::fill_n(fixture.expected.begin(), 48, 0);
  EXPECT_EQ(fixture.Values(), fixture.expected);
}

TEST(QuantizationFlagTest, Fp8RoundsWeightsThatTheirConfigurationLeavesPlain) {
  Fixture fixture("plain-float32");
  fixture.Patch(R"({"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}})");
  ASSERT_NE(fixture.Load()->quantized, nullptr);
  EXPECT_EQ(fixture.Values(), fixture.expected);
}

TEST(SampleTest, CoversWhatDecidesTheValuesBesidesTheTensors) {
  const auto sample = [](Fixture& fixture) {
    EXPECT_THAT(fixture.Load(), IsOk());
    return fixture.checkpoint->Sample();
  };
  Fixture plain("plain-float32");
  const std::string rounded = sample(plain);
  plain.options.quantization = "";
  EXPECT_NE(sample(plain), rounded);

  Fixture four_over_six("fouroversix-static-6");
  const std::string original = sample(four_over_six);
  four_over_six.options.quantization = "nvfp4";
  EXPECT_EQ(sample(four_over_six), original);
  four_over_six.Patch(R"({"weight_scale_rule": "mse"})");
  EXPECT_NE(sample(four_over_six), original);
}

TEST(DummyTest, FindsEachModulesPlaceInAMix) {
  const TempDir dir;
  dir.Write("config.json", R"({"num_hidden_layers": 32})");
  const auto dummy = OpenCheckpoint(dir.path(), {.dummy = true, .quantization = "q4_k_m"}).value();
  const auto encoding = [&](std::string_view module, bool is_table = false) {
    return dummy->GetMatrix(module, {16, 256, false, is_table})->quantized->encoding();
  };
  EXPECT_EQ(encoding("model.layers.6.self_attn.v_proj"), FindEncoding("q6_k"));
  EXPECT_EQ(encoding("model.layers.7.self_attn.v_proj"), FindEncoding("q4_k"));
  EXPECT_EQ(encoding("model.layers.6.self_attn.k_proj"), FindEncoding("q4_k"));
  EXPECT_EQ(encoding("model.embed_tokens", true), FindEncoding("q4_k"));
  EXPECT_EQ(encoding("lm_head", true), FindEncoding("q6_k"));
  EXPECT_THAT(OpenCheckpoint(dir.path(), {.dummy = true, .quantization = "q9"}).status().message(),
              AllOf(HasSubstr("q9 is unknown"), HasSubstr("nvfp4")));
}

TEST(DummyTest, LeavesPlainWhatTheConfigurationLists) {
  Fixture fixture("awq");
  fixture.options.dummy = true;
  fixture.Patch(R"({"modules_to_not_convert": ["mlp.down"]})");
  EXPECT_NE(fixture.Load()->quantized, nullptr);
  fixture.Patch(R"({"modules_to_not_convert": ["model.layers.0*"]})");
  EXPECT_EQ(fixture.Load()->quantized, nullptr);
}

}  // namespace
}  // namespace baton
