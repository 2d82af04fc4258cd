#include "worker/model/model_spec.h"

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"
#include "worker/model/rope.h"

namespace baton {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::FloatNear;
using ::testing::HasSubstr;
using ::testing::Pointwise;

absl::StatusOr<ModelSpec> ReadConfig(std::string_view text) {
  const TempDir dir;
  dir.Write("config.json", text);
  return ReadModelSpec(dir.path());
}

// `fields` come last, so they replace the model type if they name one.
absl::StatusOr<ModelSpec> Read(std::string_view model_type, std::string_view fields = "") {
  return ReadConfig(absl::StrCat(R"({"model_type": ")", model_type, "\"", fields.empty() ? "" : ",",
                                 fields, "}"));
}

std::vector<int> Sizes(const ModelSpec& spec) {
  return {spec.vocab_size, spec.hidden_size,  spec.intermediate_size, spec.num_layers(),
          spec.num_heads,  spec.num_kv_heads, spec.head_dim,          spec.max_context};
}

TEST(ModelSpecTest, DefaultsAreThoseOfTransformers) {
  EXPECT_THAT(Sizes(Read("llama").value()), ElementsAre(32000, 4096, 11008, 32, 32, 32, 128, 2048));
  EXPECT_THAT(Sizes(Read("mistral").value()),
              ElementsAre(32000, 4096, 14336, 32, 32, 8, 128, 131072));
  EXPECT_THAT(Sizes(Read("qwen2", R"("hidden_size": 2048)").value()),
              ElementsAre(151936, 2048, 22016, 32, 32, 32, 64, 32768));
  EXPECT_THAT(Sizes(Read("qwen3", R"("hidden_size": 2048)").value()),
              ElementsAre(151936, 2048, 22016, 32, 32, 32, 128, 32768));
  EXPECT_THAT(Sizes(Read("gpt2").value()), ElementsAre(50257, 768, 3072, 12, 12, 12, 64, 1024));
  // Those with only experts have no dense feed-forward, and DeepSeek's heads are those of its
  // cache.
  const std::pair<std::string_view, std::vector<int>> others[] = {
      {"mixtral", {32000, 4096, 0, 32, 32, 8, 128, 131072}},
      {"qwen2_moe", {151936, 2048, 0, 24, 16, 16, 128, 32768}},
      {"qwen3_moe", {151936, 2048, 0, 24, 32, 4, 64, 32768}},
      {"deepseek_v3", {129280, 7168, 18432, 61, 128, 1, 576, 4096}},
      {"gemma2", {256000, 2304, 9216, 26, 8, 4, 256, 8192}},
      {"gemma3", {262208, 2304, 9216, 26, 8, 4, 256, 131072}},
      {"phi3", {32064, 3072, 8192, 32, 32, 32, 96, 4096}},
      {"gpt_neox", {50432, 6144, 24576, 44, 64, 64, 96, 2048}},
      {"opt", {50272, 768, 3072, 12, 12, 12, 64, 2048}},
  };
  for (const auto& [type, sizes] : others) EXPECT_EQ(Sizes(Read(type).value()), sizes) << type;
  EXPECT_EQ(Read("mistral", R"("num_key_value_heads": null)").value().num_kv_heads, 32);
  EXPECT_EQ(Read("gpt2", R"("n_embd": 96, "hidden_size": 48)").value().hidden_size, 48);
}

TEST(ModelSpecTest, ReadsAConfigAsPeopleSaveIt) {
  const ModelSpec spec = ReadConfig(
                             "\xEF\xBB\xBF{\r\n"
                             R"("architectures": ["Qwen2ForCausalLM"], "hidden_size": 2048.0,
                                "head_dim": null, "rope_scaling": null, "quantization_config": null})")
                             .value();
  EXPECT_EQ(spec.architecture, "Qwen2ForCausalLM");
  EXPECT_EQ(spec.head_dim, 64);
}

TEST(ModelSpecTest, ReadsTheTypeUnderEitherName) {
  EXPECT_EQ(Read("llama").value().dtype, DType::kF32);
  EXPECT_EQ(Read("llama", R"("torch_dtype": "float16")").value().dtype, DType::kF16);
  EXPECT_EQ(Read("llama", R"("dtype": "bfloat16")").value().dtype, DType::kBF16);
}

TEST(ModelSpecTest, DecidesTheWindowPerLayer) {
  const std::tuple<std::string_view, std::string_view, std::vector<int>> cases[] = {
      {"llama", R"("sliding_window": 8)", {0, 0}},
      {"mistral", R"("vocab_size": 8)", {4096, 4096}},
      {"mistral", R"("sliding_window": null)", {0, 0}},
      {"mistral", R"("layer_types": ["full_attention", "sliding_attention"])", {0, 4096}},
      {"qwen2", R"("sliding_window": 8, "max_window_layers": 0)", {0, 0}},
      {"qwen2", R"("use_sliding_window": true, "max_window_layers": 2)", {0, 0}},
      {"qwen2", R"("use_sliding_window": true, "max_window_layers": 1)", {0, 4096}},
      {"qwen3",
       R"("use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1,
          "layer_types": ["sliding_attention", "full_attention"])",
       {8, 0}},
  };
  for (const auto& [type, fields, windows] : cases) {
    const ModelSpec spec = Read(type, absl::StrCat(R"("num_hidden_layers": 2,)", fields)).value();
    EXPECT_THAT(windows, ElementsAre(spec.layers[0].sliding_window, spec.layers[1].sliding_window))
        << type << " " << fields;
  }
}

TEST(ModelSpecTest, RefusesByName) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"("model_type": null)", "architectures is missing"},
      {R"("model_type": "bert")", R"(model_type "bert" is not supported; Baton serves GPT2LM)"},
      {R"("architectures": ["LlamaForTokenClassification"])", "LlamaForTokenClassification"},
      {R"("architectures": ["Qwen2ForCausalLM"])", R"("llama" does not go with Qwen2ForCausalLM)"},
      {R"("torch_dtype": "int8")", R"(torch_dtype "int8" is not supported)"},
      {R"("hidden_act": "mish")", R"(hidden_act "mish" is not supported)"},
      {R"("hidden_size": "4096")", "hidden_size must be an integer"},
      {R"("vocab_size": 0)", "vocab_size must be from 1"},
      {R"("num_hidden_layers": 1000000)", "num_hidden_layers must be from 1"},
      {R"("head_dim": 16777216)", "head_dim must be from 1"},
      {R"("head_dim": 63)", "head_dim must be even"},
      {R"("num_key_value_heads": 5)", "num_key_value_heads (5) must divide"},
      {R"("rms_norm_eps": 0)", "rms_norm_eps must be above 0"},
      {R"("rope_theta": 1)", "rope_theta must be above 1"},
      {R"("rope_scaling": "yarn")", "rope_scaling must be an object"},
      {R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type "dynamic" is not)"},
      {R"("rope_parameters": {"rope_type": "longrope"})", R"(rope_type "longrope" is not)"},
      {R"("rope_scaling": {"factor": 2})", "rope_scaling.rope_type is missing"},
      {R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
      {R"("rope_scaling": {"type": "yarn", "mscale": -1})", "mscale must not be negative"},
      {R"("rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4,
                           "high_freq_factor": 4})",
       "high_freq_factor must be above"},
      {R"("rope_scaling": {"type": "yarn"}, "rope_parameters": {"rope_theta": 1e6})",
       "hides rope_parameters.rope_theta"},
      {R"("rope_parameters": {"full_attention": {}})", "rope_parameters.full_attention is not"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor 0.5 is not"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor 0.5 is not"},
      {R"("model_type": "qwen2", "layer_types": [])", "has 0 entries for 32 layers"},
      {R"("model_type": "qwen2", "num_hidden_layers": 1, "layer_types": ["linear_attention"])",
       "unknown type linear_attention"},
      {R"("model_type": "qwen2", "num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "no window is in use"},
      {R"("model_type": "gpt2", "n_head": 5)", "n_head (5) must divide"},
      {R"("model_type": "gpt2", "add_cross_attention": true)", "add_cross_attention true is not"},
      {R"("model_type": "mixtral", "num_experts_per_tok": 9)", "per_tok must be from 1 to 8"},
      {R"("model_type": "qwen3_moe", "num_experts": 513)", "num_experts must be from 1 to 512"},
      {R"("model_type": "deepseek_v2")", "num_experts_per_tok is missing"},
      {R"("model_type": "deepseek_v2", "num_experts_per_tok": 6, "norm_topk_prob": true)",
       "norm_topk_prob true is not"},
      {R"("model_type": "deepseek_v3", "scoring_func": "softmax")", R"("softmax" is not)"},
      {R"("model_type": "deepseek_v3", "attention_bias": true)", "attention_bias true is not"},
      {R"("model_type": "deepseek_v3", "n_group": 3)", "n_group (3) cannot divide"},
      {R"("model_type": "deepseek_v3", "n_routed_experts": 16, "topk_group": 3)", "leaves fewer"},
      {R"("model_type": "gemma3_text", "use_bidirectional_attention": true)", "must be causal"},
      {R"("model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5})", "must hold full_"},
      {R"("model_type": "phi3", "rope_scaling": {"type": "linear"})", R"("linear" is not)"},
      {R"("model_type": "phi3", "rope_scaling": {"type": "su"})", "long_factor must hold"},
      {R"("model_type": "gpt_neox", "rotary_pct": 0.1)", "rotary_pct must leave an even part"},
      {R"("model_type": "opt", "do_layer_norm_before": false)", "norm_before false is not"},
      {R"("model_type": "opt", "word_embed_proj_dim": 512)", "word_embed_proj_dim 512 is not"},
  };
  for (const auto& [fields, error] : cases) {
    EXPECT_THAT(Read("llama", fields).status().message(),
                AllOf(HasSubstr("config.json: "), HasSubstr(error)));
  }
}

// The expected values are those of transformers' ROPE_INIT_FUNCTIONS, for pairs 1, 25, 32 and 63.
TEST(RopeTest, MatchesTransformersInBothLayouts) {
  const struct {
    std::string_view top;
    std::string_view theta;
    std::string_view scaling;
    std::vector<float> frequencies;
    float magnitude;
    int max_context;
  } cases[] = {
      {R"("max_position_embeddings": 2048)",
       R"("rope_theta": 10000)",
       R"("type": "linear", "factor": 4)",
       {0.216491088, 0.00684604887, 0.00249999994, 2.88695483e-05},
       1,
       8192},
      {R"("max_position_embeddings": 131072)",
       R"("rope_theta": 500000.0)",
       R"("rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 8192)",
       {0.814617217, 0.00594073068, 0.000524846022, 3.06892588e-07},
       1,
       131072},
      {R"("max_position_embeddings": 40960)",
       R"("rope_theta": 1e6)",
       R"("type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768)",
       {0.805842221, 0.0041317381, 0.000602941145, 3.10234441e-07},
       1.13862944,
       131072},
  };
  for (const auto& c : cases) {
    for (const std::string& fields :
         {absl::StrCat(c.top, ",", c.theta, R"(, "rope_scaling": {)", c.scaling, "}"),
          absl::StrCat(c.top, R"(, "rope_parameters": {)", c.theta, ",", c.scaling, "}")}) {
      SCOPED_TRACE(fields);
      const ModelSpec spec = Read("llama", fields).value();
      const std::vector<float>& all = spec.rope.inverse_frequencies;
      ASSERT_EQ(all.size(), 64);
      EXPECT_THAT(std::vector({all[1], all[25], all[32], all[63]}),
                  Pointwise(FloatEq(), c.frequencies));
      EXPECT_FLOAT_EQ(spec.rope.magnitude, c.magnitude);
      EXPECT_EQ(spec.max_context, c.max_context);
    }
  }
}

TEST(RopeTest, YarnsAttnFactorMultipliesTheMagnitudeUnlessThatIsGiven) {
  const auto magnitude = [](std::string_view fields) {
    return Read("llama",
                absl::StrCat(R"("rope_scaling": {"type": "yarn", "factor": 4, )", fields, "}"))
        .value()
        .rope.magnitude;
  };
  // DeepSeek-R1-0528-Qwen3-8B's, which is 1 / (1 + 0.1 ln 4).
  EXPECT_FLOAT_EQ(magnitude(R"("attn_factor": 0.8782488562869419)"), 1);
  EXPECT_FLOAT_EQ(magnitude(R"("attn_factor": 0.5, "attention_factor": 1.25)"), 1.25);
}

TEST(RopeTest, LongRopeTakesItsLongFactorsOnlyForALongerContext) {
  const ModelSpec whole = Read("phi3", R"("head_dim": 2, "max_position_embeddings": 131072,
      "rope_scaling": {"type": "longrope", "short_factor": [2], "long_factor": [8]})")
                              .value();
  const std::tuple<std::optional<int>, float, int> cases[] = {
      {std::nullopt, 0.5, 4096}, {4096, 0.5, 4096}, {4097, 0.125, 131072}};
  for (const auto& [max_model_len, frequency, context] : cases) {
    ModelSpec spec = whole;
    FitRopeToContext(max_model_len, spec);
    EXPECT_THAT(spec.rope.inverse_frequencies, ElementsAre(frequency));
    EXPECT_EQ(spec.max_context, context);
  }
}

TEST(RopeTest, ARowIsCosinesThenSines) {
  const RopeSpec rope = {.inverse_frequencies = {1, 0.5}, .magnitude = 2};
  const std::vector<float> expected = {1.0806,  1.7552, 1.6829, 0.9589,
                                       -0.8323, 1.0806, 1.8186, 1.6829};
  EXPECT_THAT(RopeTable(rope, /*first=*/1, /*count=*/2), Pointwise(FloatNear(1e-4), expected));
}

}  // namespace
}  // namespace baton
