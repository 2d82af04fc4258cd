#include "worker/model/model_spec.h"

#include <algorithm>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/checkpoint/config.h"
#include "worker/model/families/families.h"

namespace baton {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  // The class without the output matrix. It can generate too, if its embeddings are tied.
  std::string_view base_architecture;
  absl::StatusOr<ModelSpec> (*read_spec)(const Config& config);
};

constexpr Family kFamilies[] = {
    {"gpt2", "GPT2LMHeadModel", "GPT2Model", Gpt2Spec},
    {"llama", "LlamaForCausalLM", "LlamaModel", LlamaSpec},
    {"mistral", "MistralForCausalLM", "MistralModel", MistralSpec},
    {"qwen2", "Qwen2ForCausalLM", "Qwen2Model", Qwen2Spec},
    {"qwen3", "Qwen3ForCausalLM", "Qwen3Model", Qwen3Spec},
    {"deepseek_v2", "DeepseekV2ForCausalLM", "DeepseekV2Model", DeepSeekV2Spec},
    {"deepseek_v3", "DeepseekV3ForCausalLM", "DeepseekV3Model", DeepSeekV3Spec},
    {"gemma2", "Gemma2ForCausalLM", "Gemma2Model", Gemma2Spec},
    {"gemma3_text", "Gemma3ForCausalLM", "Gemma3TextModel", Gemma3TextSpec},
    {"gemma3", "Gemma3ForConditionalGeneration", "Gemma3Model", Gemma3Spec},
    {"gpt_neox", "GPTNeoXForCausalLM", "GPTNeoXModel", GptNeoXSpec},
    {"mixtral", "MixtralForCausalLM", "MixtralModel", MixtralSpec},
    {"opt", "OPTForCausalLM", "OPTModel", OptSpec},
    {"phi3", "Phi3ForCausalLM", "Phi3Model", Phi3Spec},
    {"qwen2_moe", "Qwen2MoeForCausalLM", "Qwen2MoeModel", Qwen2MoeSpec},
    {"qwen3_moe", "Qwen3MoeForCausalLM", "Qwen3MoeModel", Qwen3MoeSpec},
};

// transformers goes by model_type. Only `architectures` tells a classifier from a generator, so
// whichever of the two fields the config has must name the family.
absl::StatusOr<const Family*> FindFamily(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const auto model_type, config.Get<std::string>("model_type", ""));
  ABSL_ASSIGN_OR_RETURN(const auto classes, config.GetList<std::string>("architectures"));
  if (model_type.empty() && classes.empty()) {
    return config.Invalid("architectures", "is missing, and so is model_type");
  }
  std::string known;
  for (const Family& family : kFamilies) {
    absl::StrAppend(&known, known.empty() ? "" : ", ", family.architecture);
    const bool listed = std::ranges::any_of(classes, [&](const std::string& name) {
      return name == family.architecture || name == family.base_architecture;
    });
    if (listed && !model_type.empty() && model_type != family.model_type) {
      return config.Invalid("model_type", absl::StrCat("\"", model_type, "\" does not go with ",
                                                       family.architecture));
    }
    if (listed || (classes.empty() && model_type == family.model_type)) return &family;
  }
  return config.Unsupported(classes.empty() ? "model_type" : "architectures",
                            absl::StrCat("Baton serves ", known));
}

absl::StatusOr<DType> ReadDType(const Config& config) {
  const std::string_view key = config.Has("dtype") ? "dtype" : "torch_dtype";
  ABSL_ASSIGN_OR_RETURN(const std::string name, config.Get<std::string>(key, "float32"));
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    if (name == NameOf(dtype)) return dtype;
  }
  return config.Unsupported(key, "weights must be float32, float16 or bfloat16");
}

}  // namespace

absl::StatusOr<ModelSpec> ReadModelSpec(const std::filesystem::path& model) {
  ABSL_ASSIGN_OR_RETURN(const Config config, ReadModelConfig(model));
  ABSL_ASSIGN_OR_RETURN(const Family* family, FindFamily(config));
  ABSL_ASSIGN_OR_RETURN(ModelSpec spec, family->read_spec(config));
  spec.architecture = family->architecture;
  ABSL_ASSIGN_OR_RETURN(spec.dtype, ReadDType(config));
  return spec;
}

}  // namespace baton
