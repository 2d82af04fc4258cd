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
#include "kernels/mixture_ops.h"
#include "worker/checkpoint/gguf/architectures.h"

namespace baton {
namespace {

constexpr int kMaxBlocks = 1024;
// Values of expert_gating_func.
constexpr int kSoftmaxGating = 1;
constexpr int kSigmoidGating = 2;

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
  constexpr std::string_view kFactors[] = {
      "embedding_scale", "expert_group_count", "expert_group_used_count", "expert_weights_scale",
      "logit_scale",     "residual_scale",     "rope.scaling.attn_factor"};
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
    config_["model_type"] = architecture_.model_type;
    config_[std::string(kFromGgufKey)] = true;
    config_["dtype"] = NameOf(CommonDType());
    config_["tie_word_embeddings"] = model_.Find("output.weight") == nullptr;
    ABSL_RETURN_IF_ERROR(ReadSizes());
    ABSL_RETURN_IF_ERROR(ReadVocabSize());
    ABSL_RETURN_IF_ERROR(ReadDialect());
    ABSL_RETURN_IF_ERROR(RefuseUnread());
    return std::move(config_);
  }

 private:
  // The whole name of one of the architecture's keys, which from now on counts as honoured.
  std::string Key(std::string_view name) {
    return *honoured_.insert(absl::StrCat(prefix_, name)).first;
  }

  bool HasKey(std::string_view name) const { return metadata_.Has(absl::StrCat(prefix_, name)); }

  // Whether the tensor is in a layer.
  bool HasTensor(int layer, std::string_view name) const {
    return model_.Find(absl::StrCat("blk.", layer, ".", name)) != nullptr;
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
    if (architecture_.dialect != GgufDialect::kDeepSeek) {
      ABSL_RETURN_IF_ERROR(RequireEqual("attention.value_length", head_dim_,
                                        "keys and values must be equally long"));
    }
    ABSL_ASSIGN_OR_RETURN(config_["max_position_embeddings"],
                          metadata_.GetSize(Key("context_length")));
    ABSL_ASSIGN_OR_RETURN(config_["intermediate_size"],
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

  absl::Status ReadDialect() {
    switch (architecture_.dialect) {
      case GgufDialect::kGpt2:
        return ReadGpt2();
      case GgufDialect::kGptNeoX:
        return ReadGptNeoX();
      case GgufDialect::kGemma:
        return ReadGemma();
      case GgufDialect::kPhi3:
        return ReadPhi3();
      case GgufDialect::kQwenMoe:
        return ReadQwenMoe();
      case GgufDialect::kDeepSeek:
        return ReadDeepSeek();
      case GgufDialect::kLlama:
        break;
    }
    return ReadLlama();
  }

  absl::Status ReadGpt2() {
    config_["n_inner"] = config_["intermediate_size"].get<int>();
    ABSL_ASSIGN_OR_RETURN(config_["layer_norm_epsilon"],
                          metadata_.GetPositive(Key("attention.layer_norm_epsilon")));
    return RequireEqual("attention.head_count_kv", num_heads_, "GPT-2 has one for each head");
  }

  absl::Status ReadGptNeoX() {
    ABSL_ASSIGN_OR_RETURN(config_["layer_norm_eps"],
                          metadata_.GetPositive(Key("attention.layer_norm_epsilon")));
    ABSL_ASSIGN_OR_RETURN(config_["use_parallel_residual"],
                          metadata_.Get<bool>(Key("use_parallel_residual")));
    config_["attention_bias"] = HasBias(".attn_qkv");
    ABSL_RETURN_IF_ERROR(ReadRope(/*may_be_partial=*/true));
    return RequireEqual("attention.head_count_kv", num_heads_, "GPT-NeoX has one for each head");
  }

  absl::Status ReadLlama() {
    ABSL_RETURN_IF_ERROR(ReadLlamaLike());
    if (architecture_.name != "llama") return absl::OkStatus();
    // GGUF calls all three llama, but only Llama has biases, and it has no window and no experts.
    ABSL_ASSIGN_OR_RETURN(const int64_t num_experts,
                          metadata_.Get<int64_t>(Key("expert_count"), 0));
    if (num_experts == 0 && !config_.contains("sliding_window")) return absl::OkStatus();
    if (HasBias(".")) {
      return num_experts == 0
                 ? metadata_.Unsupported(Key("attention.sliding_window"),
                                         "a llama with biases has no window")
                 : metadata_.Unsupported(Key("expert_count"), "a llama with biases has no experts");
    }
    if (num_experts != 0 && !HasTensor(0, "ffn_gate_inp.weight")) {
      return metadata_.Unsupported(Key("expert_count"), "the file has no router");
    }
    config_["model_type"] = num_experts == 0 ? "mistral" : "mixtral";
    return num_experts == 0 ? absl::OkStatus() : ReadExpertCounts();
  }

  absl::Status ReadGemma() {
    const bool is_gemma2 = architecture_.name == "gemma2";
    ABSL_RETURN_IF_ERROR(ReadLlamaLike(/*window_period=*/is_gemma2 ? 2 : 6));
    if (!config_.contains("sliding_window") && !is_gemma2) config_["sliding_window"] = nullptr;
    // The file lacks this, so as in llama.cpp the 27B models are known by their depth.
    const bool is_27b = num_layers_ == (is_gemma2 ? 46 : 62);
    config_["query_pre_attn_scalar"] =
        is_27b ? config_["hidden_size"].get<int>() / num_heads_ : head_dim_;
    if (HasKey("attention.scale")) {
      ABSL_ASSIGN_OR_RETURN(const double scale, metadata_.GetPositive(Key("attention.scale")));
      config_["query_pre_attn_scalar"] = 1 / (scale * scale);
    }
    for (const char* name : {"attn_logit_softcapping", "final_logit_softcapping"}) {
      const Json* cap = FindMember(metadata_.object(), Key(name));
      if (cap != nullptr) config_[name] = *cap == 0 ? Json() : *cap;
    }
    if (HasKey("hidden_activation")) {
      ABSL_ASSIGN_OR_RETURN(config_["hidden_activation"],
                            metadata_.Get<std::string>(Key("hidden_activation")));
    }
    if (is_gemma2) return absl::OkStatus();
    Json both;
    both["full_attention"] = config_["rope_parameters"];
    ABSL_ASSIGN_OR_RETURN(both["sliding_attention"]["rope_theta"],
                          metadata_.GetPositive(Key("rope.freq_base_swa"), 10000));
    config_["rope_parameters"] = std::move(both);
    return absl::OkStatus();
  }

  absl::Status ReadPhi3() {
    ABSL_RETURN_IF_ERROR(ReadLlamaLike(/*window_period=*/0, /*may_be_partial=*/true));
    if (model_.Find(kGgufLongRopeDivisors) == nullptr &&
        model_.Find(kGgufShortRopeDivisors) == nullptr) {
      return absl::OkStatus();
    }
    Json& rope = config_["rope_parameters"];
    rope["rope_type"] = "longrope";
    ABSL_ASSIGN_OR_RETURN(rope["short_factor"], ReadDivisors(kGgufShortRopeDivisors));
    ABSL_ASSIGN_OR_RETURN(rope["long_factor"], ReadDivisors(kGgufLongRopeDivisors));
    ABSL_ASSIGN_OR_RETURN(rope["original_max_position_embeddings"],
                          metadata_.GetSize(Key("rope.scaling.original_context_length")));
    ABSL_ASSIGN_OR_RETURN(rope["attention_factor"],
                          metadata_.GetPositive(Key("rope.scaling.attn_factor"), 1));
    return absl::OkStatus();
  }

  absl::Status ReadQwenMoe() {
    ABSL_RETURN_IF_ERROR(ReadLlamaLike());
    ABSL_RETURN_IF_ERROR(ReadExpertCounts());
    const bool is_qwen2 = architecture_.name == "qwen2moe";
    config_["qkv_bias"] = HasBias(".attn_");
    ABSL_ASSIGN_OR_RETURN(config_["norm_topk_prob"],
                          metadata_.Get<bool>(Key("expert_weights_norm"), !is_qwen2));
    for (int layer = 0; layer < num_layers_; ++layer) {
      if (HasTensor(layer, "ffn_down.weight")) config_["mlp_only_layers"].push_back(layer);
    }
    // Early files lack both widths, and these are what llama.cpp then assumes.
    const int width = config_["intermediate_size"].get<int>();
    const int top_k = config_["num_experts_per_tok"].get<int>();
    ABSL_ASSIGN_OR_RETURN(config_["moe_intermediate_size"],
                          metadata_.GetSize(Key("expert_feed_forward_length"), width / top_k));
    if (!is_qwen2) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(config_["shared_expert_intermediate_size"],
                          metadata_.GetSize(Key("expert_shared_feed_forward_length"), width));
    return absl::OkStatus();
  }

  absl::Status ReadDeepSeek() {
    ABSL_RETURN_IF_ERROR(ReadLatentSizes());
    ABSL_RETURN_IF_ERROR(ReadLlamaLike());
    config_["num_key_value_heads"] = num_heads_;
    // The file has only the second, and no published model has two that differ.
    ABSL_ASSIGN_OR_RETURN(const double tenth,
                          metadata_.Get<double>(Key("rope.scaling.yarn_log_multiplier"), 0));
    for (const char* name : {"mscale", "mscale_all_dim"})
      config_["rope_parameters"][name] = 10 * tenth;

    ABSL_RETURN_IF_ERROR(ReadExpertCounts());
    ABSL_ASSIGN_OR_RETURN(config_["moe_intermediate_size"],
                          metadata_.GetSize(Key("expert_feed_forward_length")));
    ABSL_ASSIGN_OR_RETURN(config_["n_shared_experts"],
                          metadata_.Get<int32_t>(Key("expert_shared_count"), 0));
    ABSL_ASSIGN_OR_RETURN(config_["first_k_dense_replace"],
                          metadata_.Get<int32_t>(Key("leading_dense_block_count"), 0));
    ABSL_ASSIGN_OR_RETURN(config_["routed_scaling_factor"],
                          metadata_.GetPositive(Key("expert_weights_scale"), 1));
    ABSL_ASSIGN_OR_RETURN(config_["norm_topk_prob"],
                          metadata_.Get<bool>(Key("expert_weights_norm"), false));
    LOG_IF(WARNING, !HasKey("expert_group_count"))
        << file_.name()
        << " does not say whether its experts are grouped, so as in llama.cpp they are not; a "
           "newer conversion says";
    ABSL_ASSIGN_OR_RETURN(config_["n_group"], metadata_.GetSize(Key("expert_group_count"), 1));
    ABSL_ASSIGN_OR_RETURN(config_["topk_group"],
                          metadata_.GetSize(Key("expert_group_used_count"), 1));
    const std::string key = Key("expert_gating_func");
    ABSL_ASSIGN_OR_RETURN(const int gating, metadata_.GetSize(key, kSoftmaxGating, kSigmoidGating));
    config_["model_type"] = gating == kSigmoidGating ? "deepseek_v3" : "deepseek_v2";
    config_["topk_method"] = gating == kSigmoidGating ? "noaux_tc" : "group_limited_greedy";
    return absl::OkStatus();
  }

  // Newer files describe the cache under the usual keys, and a head under those that end in _mla.
  absl::Status ReadLatentSizes() {
    ABSL_ASSIGN_OR_RETURN(const int cached_value_dim,
                          metadata_.GetSize(Key("attention.value_length")));
    ABSL_ASSIGN_OR_RETURN(const int query_dim,
                          metadata_.GetSize(Key("attention.key_length_mla"), head_dim_));
    ABSL_ASSIGN_OR_RETURN(config_["v_head_dim"],
                          metadata_.GetSize(Key("attention.value_length_mla"), cached_value_dim));
    ABSL_ASSIGN_OR_RETURN(head_dim_,
                          metadata_.GetSize(Key("rope.dimension_count"), {}, query_dim - 1));
    config_["qk_rope_head_dim"] = head_dim_;
    config_["qk_nope_head_dim"] = query_dim - head_dim_;
    ABSL_ASSIGN_OR_RETURN(config_["kv_lora_rank"],
                          metadata_.GetSize(Key("attention.kv_lora_rank")));
    ABSL_ASSIGN_OR_RETURN(const int rank, metadata_.Get<int32_t>(Key("attention.q_lora_rank"), 0));
    config_["q_lora_rank"] = rank == 0 ? Json() : Json(rank);
    return absl::OkStatus();
  }

  absl::Status ReadExpertCounts() {
    ABSL_ASSIGN_OR_RETURN(const int count, metadata_.GetSize(Key("expert_count"), {}, kMaxExperts));
    config_["num_local_experts"] = count;
    ABSL_ASSIGN_OR_RETURN(config_["num_experts_per_tok"],
                          metadata_.GetSize(Key("expert_used_count"), {}, count));
    if (architecture_.dialect == GgufDialect::kDeepSeek) return absl::OkStatus();
    return RequireEqual("expert_gating_func", kSoftmaxGating, "this architecture has a softmax");
  }

  // Unless the file says otherwise, the last of each `window_period` layers has no window.
  absl::Status ReadLlamaLike(int window_period = 0, bool may_be_partial = false) {
    ABSL_ASSIGN_OR_RETURN(config_["num_key_value_heads"],
                          metadata_.GetSize(Key("attention.head_count_kv"), num_heads_));
    ABSL_ASSIGN_OR_RETURN(config_["rms_norm_eps"],
                          metadata_.GetPositive(Key("attention.layer_norm_rms_epsilon")));
    config_["attention_bias"] = HasBias(".attn_");
    config_["mlp_bias"] = HasBias(".ffn_");
    ABSL_RETURN_IF_ERROR(ReadRope(may_be_partial));
    return architecture_.dialect == GgufDialect::kDeepSeek ? absl::OkStatus()
                                                           : ReadWindow(window_period);
  }

  absl::Status ReadRope(bool may_be_partial) {
    const std::string dim_key = Key("rope.dimension_count");
    ABSL_ASSIGN_OR_RETURN(rotary_dim_, metadata_.GetSize(dim_key, head_dim_));
    if (rotary_dim_ > head_dim_ || (rotary_dim_ < head_dim_ && !may_be_partial)) {
      return metadata_.Unsupported(dim_key, "whole heads must be rotated");
    }
    Json rope;
    // It is multiplied out and rounded down again, which the half makes safe.
    rope["partial_rotary_factor"] = std::min((rotary_dim_ + 0.5) / head_dim_, 1.0);
    ABSL_ASSIGN_OR_RETURN(rope["rope_theta"], metadata_.GetPositive(Key("rope.freq_base"), 10000));
    ABSL_RETURN_IF_ERROR(ReadRopeScaling(rope));
    if (model_.Find(kGgufRopeDivisors) != nullptr) {
      ABSL_ASSIGN_OR_RETURN(rope["frequency_divisors"], ReadDivisors(kGgufRopeDivisors));
    }
    config_["rope_parameters"] = std::move(rope);
    return absl::OkStatus();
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

  absl::StatusOr<std::vector<float>> ReadDivisors(std::string_view name) const {
    ABSL_ASSIGN_OR_RETURN(auto divisors, model_.GetVector(name, rotary_dim_ / 2));
    if (std::ranges::all_of(divisors, [](float x) { return x > 0 && std::isnormal(x); }))
      return divisors;
    return metadata_.Invalid(name, "must hold finite numbers above 0");
  }

  absl::Status ReadWindow(int period) {
    const std::string key = Key("attention.sliding_window");
    ABSL_ASSIGN_OR_RETURN(const int64_t window, metadata_.Get<int64_t>(key, 0));
    if (window == 0) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(config_["sliding_window"], metadata_.GetSize(key));
    config_["use_sliding_window"] = true;

    // The pattern is a period, or says of each layer whether it slides.
    const std::string pattern_key = Key("attention.sliding_window_pattern");
    std::vector<double> pattern;
    if (const Json* value = FindMember(metadata_.object(), pattern_key);
        value != nullptr && value->is_array()) {
      ABSL_ASSIGN_OR_RETURN(pattern, file_.GetNumbers(pattern_key));
    } else {
      if (value != nullptr) {
        ABSL_ASSIGN_OR_RETURN(period, metadata_.GetSize(pattern_key));
      }
      for (int i = 1; i <= num_layers_; ++i) pattern.push_back(period == 0 ? 1 : i % period);
    }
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
  int rotary_dim_ = 0;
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
