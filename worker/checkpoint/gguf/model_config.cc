#include "worker/checkpoint/gguf/model_config.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "worker/checkpoint/gguf/architectures.h"

namespace baton {
namespace {

constexpr int kMaxBlocks = 1024;

// Keys that say nothing about how tokens are generated.
constexpr std::string_view kInformativeKeys[] = {
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon",     "pooling_type",
    "rope.scaling.finetuned",       "rope.scaling.original_context_length", "tensor_data_layout",
};

// Whether a key that nothing reads has the value that changes nothing.
bool IsSwitchedOff(std::string_view key, const Json& value) {
  if (key == "attention.causal") return value == true;
  if (key == "hidden_activation") return value == "silu";
  if (value == 0 || value == false) return true;
  constexpr std::string_view kFactors[] = {"embedding_scale", "logit_scale", "residual_scale",
                                           "rope.scaling.attn_factor"};
  return value == 1 && std::ranges::count(kFactors, key) > 0;
}

class ConfigMaker {
 public:
  ConfigMaker(const GgufModel& model, const GgufArchitecture& architecture)
      : model_(model),
        file_(model.first_part()),
        metadata_(file_.metadata()),
        architecture_(architecture),
        prefix_(absl::StrCat(architecture.name, ".")) {}

  absl::StatusOr<Json> Make() && {
    config_["model_type"] = architecture_.name;
    config_["dtype"] = NameOf(CommonDType());
    config_["tie_word_embeddings"] = model_.Find("output.weight") == nullptr;
    ABSL_RETURN_IF_ERROR(ReadSizes());
    ABSL_RETURN_IF_ERROR(ReadVocabSize());
    ABSL_RETURN_IF_ERROR(architecture_.is_llama_like ? ReadLlamaLike() : ReadGpt2());
    ABSL_RETURN_IF_ERROR(RefuseUnread());
    return std::move(config_);
  }

 private:
  // The whole name of one of the architecture's keys, which from now on counts as honoured.
  std::string Key(std::string_view name) {
    return *honoured_.insert(absl::StrCat(prefix_, name)).first;
  }

  absl::Status RequireEqual(std::string_view name, int expected, std::string_view advice) {
    ABSL_ASSIGN_OR_RETURN(const int value, metadata_.GetSize(Key(name), expected));
    return value == expected ? absl::OkStatus() : metadata_.Unsupported(Key(name), advice);
  }

  bool HasBias(std::string_view module_prefix) const {
    return std::ranges::any_of(model_.tensors(), [&](const auto& entry) {
      return entry.first.ends_with(".bias") && absl::StrContains(entry.first, module_prefix);
    });
  }

  // The type of the matrices if they share a plain one. It decides what a GPU computes in, and
  // bfloat16 is the one that no model overflows.
  DType CommonDType() const {
    std::optional<DType> common;
    for (const auto& [name, tensor] : model_.tensors()) {
      if (tensor.shape.size() != 2 || !name.starts_with("blk.")) continue;
      const DType dtype = tensor.type->plain.value_or(DType::kBF16);
      common = common.value_or(dtype) == dtype ? dtype : DType::kBF16;
    }
    return common.value_or(DType::kBF16);
  }

  absl::Status ReadSizes() {
    ABSL_ASSIGN_OR_RETURN(num_layers_, metadata_.GetSize(Key("block_count"), {}, kMaxBlocks));
    ABSL_ASSIGN_OR_RETURN(const int hidden_size, metadata_.GetSize(Key("embedding_length")));
    ABSL_ASSIGN_OR_RETURN(num_heads_, metadata_.GetSize(Key("attention.head_count")));
    ABSL_ASSIGN_OR_RETURN(head_dim_,
                          metadata_.GetSize(Key("attention.key_length"), hidden_size / num_heads_));
    ABSL_RETURN_IF_ERROR(
        RequireEqual("attention.value_length", head_dim_, "keys and values must be equally long"));
    ABSL_ASSIGN_OR_RETURN(config_["max_position_embeddings"],
                          metadata_.GetSize(Key("context_length")));
    ABSL_ASSIGN_OR_RETURN(config_[architecture_.is_llama_like ? "intermediate_size" : "n_inner"],
                          metadata_.GetSize(Key("feed_forward_length")));
    config_["num_hidden_layers"] = num_layers_;
    config_["hidden_size"] = hidden_size;
    config_["num_attention_heads"] = num_heads_;
    config_["head_dim"] = head_dim_;
    return absl::OkStatus();
  }

  absl::Status ReadVocabSize() {
    constexpr std::string_view kTokens = "tokenizer.ggml.tokens";
    const auto num_tokens = static_cast<int>(file_.ArraySize(kTokens));
    std::optional<int> implied;
    if (num_tokens > 0) implied = num_tokens;
    if (const GgufTensor* table = model_.Find("token_embd.weight")) implied = table->shape.front();
    ABSL_ASSIGN_OR_RETURN(const int size, metadata_.GetSize(Key("vocab_size"), implied));
    if (num_tokens > size) {
      return metadata_.Invalid(kTokens, absl::StrCat("has ", num_tokens, " tokens, more than the ",
                                                     size, " rows of token_embd.weight"));
    }
    config_["vocab_size"] = size;
    return absl::OkStatus();
  }

  absl::Status ReadGpt2() {
    ABSL_ASSIGN_OR_RETURN(config_["layer_norm_epsilon"],
                          metadata_.GetPositive(Key("attention.layer_norm_epsilon")));
    return RequireEqual("attention.head_count_kv", num_heads_, "GPT-2 has one for each head");
  }

  absl::Status ReadLlamaLike() {
    ABSL_ASSIGN_OR_RETURN(config_["num_key_value_heads"],
                          metadata_.GetSize(Key("attention.head_count_kv"), num_heads_));
    ABSL_ASSIGN_OR_RETURN(config_["rms_norm_eps"],
                          metadata_.GetPositive(Key("attention.layer_norm_rms_epsilon")));
    config_["attention_bias"] = HasBias(".attn_");
    config_["mlp_bias"] = HasBias(".ffn_");
    ABSL_RETURN_IF_ERROR(
        RequireEqual("rope.dimension_count", head_dim_, "whole heads must be rotated"));
    Json rope;
    ABSL_ASSIGN_OR_RETURN(rope["rope_theta"], metadata_.GetPositive(Key("rope.freq_base"), 10000));
    ABSL_RETURN_IF_ERROR(ReadRopeScaling(rope));
    ABSL_RETURN_IF_ERROR(ReadRopeDivisors(rope));
    config_["rope_parameters"] = std::move(rope);
    return ReadWindow();
  }

  absl::Status ReadRopeScaling(Json& rope) {
    // The converter writes either attention_factor here, which replaces YaRN's magnitude, or
    // attn_factor, which multiplies it.
    const std::string unclear_key = Key("rope.scaling.yarn_attn_factor");
    LOG_IF(WARNING, metadata_.Has(unclear_key))
        << file_.name() << ": " << unclear_key << " is ignored, as in llama.cpp, because the file "
        << "does not say whether it replaces or multiplies YaRN's own factor";

    // A factor without a type is linear, and a factor of 0 is none.
    const std::string type_key = Key("rope.scaling.type");
    ABSL_ASSIGN_OR_RETURN(const auto type, metadata_.Get<std::string>(type_key, "linear"));
    if (type != "none" && type != "linear" && type != "yarn") {
      return metadata_.Unsupported(type_key, "the kinds of scaling are none, linear and yarn");
    }
    const std::string old_key = Key("rope.scale_linear");
    std::string factor_key = Key("rope.scaling.factor");
    if (!metadata_.Has(factor_key)) factor_key = old_key;
    ABSL_ASSIGN_OR_RETURN(const double factor, metadata_.Get<double>(factor_key, 0));
    if (type == "none" || factor == 0) return absl::OkStatus();
    rope["rope_type"] = type;
    ABSL_ASSIGN_OR_RETURN(rope["factor"], metadata_.GetPositive(factor_key));
    if (type != "yarn") return absl::OkStatus();

    constexpr std::pair<std::string_view, const char*> kYarnFields[] = {
        {"rope.scaling.attn_factor", "attn_factor"},
        {"rope.scaling.original_context_length", "original_max_position_embeddings"},
        {"rope.scaling.yarn_beta_fast", "beta_fast"},
        {"rope.scaling.yarn_beta_slow", "beta_slow"},
        {"rope.scaling.yarn_truncate", "truncate"},
    };
    for (const auto& [name, field] : kYarnFields) {
      if (const Json* value = FindMember(metadata_.object(), Key(name))) rope[field] = *value;
    }
    return RequireEqual("rope.scaling.yarn_ext_factor", 1, "it must be 1");
  }

  absl::Status ReadRopeDivisors(Json& rope) const {
    if (model_.Find(kGgufRopeDivisors) == nullptr) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const auto divisors, model_.GetVector(kGgufRopeDivisors, head_dim_ / 2));
    if (!std::ranges::all_of(divisors, [](float x) { return x > 0 && std::isnormal(x); })) {
      return metadata_.Invalid(kGgufRopeDivisors, "must hold finite numbers above 0");
    }
    rope["frequency_divisors"] = divisors;
    return absl::OkStatus();
  }

  absl::Status ReadWindow() {
    const std::string key = Key("attention.sliding_window");
    ABSL_ASSIGN_OR_RETURN(const int64_t window, metadata_.Get<int64_t>(key, 0));
    if (window == 0) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(config_["sliding_window"], metadata_.GetSize(key));
    config_["use_sliding_window"] = true;
    config_["max_window_layers"] = 0;
    if (architecture_.name == "llama") {
      // GGUF calls both llama, but of the two only Mistral has a window, and only Llama has biases.
      if (HasBias(".")) return metadata_.Unsupported(key, "a llama with biases has no window");
      config_["model_type"] = "mistral";
    }

    const std::string pattern_key = Key("attention.sliding_window_pattern");
    if (!metadata_.Has(pattern_key)) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const std::vector<double> pattern, file_.GetNumbers(pattern_key));
    if (std::ssize(pattern) != num_layers_) {
      return metadata_.Invalid(pattern_key, "must have an entry for each layer");
    }
    for (const double slides : pattern) {
      config_["layer_types"].push_back(slides != 0 ? "sliding_attention" : "full_attention");
    }
    return absl::OkStatus();
  }

  absl::Status RefuseUnread() const {
    for (const auto& [key, value] : metadata_.object().get_ref<const Json::object_t&>()) {
      if (!key.starts_with(prefix_) || honoured_.contains(key)) continue;
      const std::string_view name = std::string_view(key).substr(prefix_.size());
      if (std::ranges::count(kInformativeKeys, name) > 0 || IsSwitchedOff(name, value)) continue;
      return metadata_.Unsupported(key, "without it the model would compute something else");
    }
    return absl::OkStatus();
  }

  const GgufModel& model_;
  const GgufFile& file_;
  const Config& metadata_;
  const GgufArchitecture& architecture_;
  const std::string prefix_;

  absl::flat_hash_set<std::string> honoured_;
  int num_layers_ = 0;
  int num_heads_ = 0;
  int head_dim_ = 0;
  Json config_;
};

}  // namespace

absl::StatusOr<Config> MakeGgufConfig(const GgufModel& model) {
  const GgufFile& file = model.first_part();
  ABSL_ASSIGN_OR_RETURN(const auto* architecture, FindGgufArchitecture(file.metadata()));
  ABSL_ASSIGN_OR_RETURN(Json config, ConfigMaker(model, *architecture).Make());
  return Config::FromObject(std::move(config), file.name());
}

}  // namespace baton
