#include "services/http/kobold_request.h"

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/sampler_chain.h"
#include "router/served_model.h"
#include "services/http/message_fields.h"
#include "services/http/openai_sampling.h"

namespace baton {
namespace {

using Sampling = v1::SamplingParams;

constexpr size_t kMaxGenkeyBytes = 256;
// eta_cutoff and eps_cutoff count in ten-thousandths.
constexpr float kCutoffScale = 1e4F;

template <typename T>
using Setter = void (Sampling::*)(T);

struct Scalar {
  std::string_view name;
  std::variant<Setter<float>, Setter<int32_t>, Setter<int64_t>, Setter<bool>> set;
};

constexpr Scalar kScalars[] = {
    {"bypass_eos", &Sampling::set_ignore_eos},
    {"dry_allowed_length", &Sampling::set_dry_allowed_length},
    {"dry_base", &Sampling::set_dry_base},
    {"dry_multiplier", &Sampling::set_dry_multiplier},
    {"dry_penalty_last_n", &Sampling::set_dry_range},
    {"dynatemp_exponent", &Sampling::set_dynatemp_exponent},
    {"eps_cutoff", &Sampling::set_epsilon_cutoff},
    {"eta_cutoff", &Sampling::set_eta_cutoff},
    {"include_stop_str_in_output", &Sampling::set_include_stop_str_in_output},
    {"max_length", &Sampling::set_max_tokens},
    {"min_p", &Sampling::set_min_p},
    {"mirostat", &Sampling::set_mirostat_mode},
    {"mirostat_eta", &Sampling::set_mirostat_eta},
    {"mirostat_tau", &Sampling::set_mirostat_tau},
    {"n", &Sampling::set_n},
    {"nsigma", &Sampling::set_nsigma},
    {"presence_penalty", &Sampling::set_presence_penalty},
    {"rep_pen", &Sampling::set_repetition_penalty},
    {"sampler_seed", &Sampling::set_seed},
    {"smoothing_curve", &Sampling::set_smoothing_curve},
    {"smoothing_factor", &Sampling::set_smoothing_factor},
    {"temperature", &Sampling::set_temperature},
    {"tfs", &Sampling::set_tfs},
    {"top_a", &Sampling::set_top_a},
    {"top_k", &Sampling::set_top_k},
    {"top_p", &Sampling::set_top_p},
    {"typical", &Sampling::set_typical_p},
    {"xtc_probability", &Sampling::set_xtc_probability},
    {"xtc_threshold", &Sampling::set_xtc_threshold},
};

// The fields that the router checks under another name than they have here.
constexpr std::pair<std::string_view, std::string_view> kRenamedFields[] = {
    {"dry_range", "dry_penalty_last_n"}, {"epsilon_cutoff", "eps_cutoff"},
    {"mirostat_mode", "mirostat"},       {"repetition_penalty", "rep_pen"},
    {"stop", "stop_sequence"},           {"typical_p", "typical"}};

// Front ends send these with every request, as false or empty.
constexpr std::string_view kUnsupportedFields[] = {"banned_tokens", "frmtadsnsp",  "frmtrmblln",
                                                   "frmtrmspch",    "frmttriminc", "images",
                                                   "logprobs",      "soft_prompt"};

// The numbers of `sampler_order`.
enum KoboldStage : int32_t { kTopK, kTopA, kTopP, kTailFree, kTypical, kTemperature, kRepPen };

absl::Status RefuseUnsupported(const JsonField& body) {
  for (const std::string_view name : kUnsupportedFields) {
    const JsonField field = body[name];
    if (!field.is_set()) continue;
    const Json& value = field.value();
    if (value == false || value == Json("") || value == Json::array()) continue;
    return field.Error("is not supported, except as false or empty");
  }
  return absl::OkStatus();
}

absl::StatusOr<float> ProbabilityOfCutoff(const JsonField& field, float cutoff) {
  if (cutoff < 0 || cutoff > kCutoffScale) return field.Error("must be between 0 and 10000");
  return cutoff / kCutoffScale;
}

absl::Status ReadScalars(const JsonField& body, Sampling& sampling) {
  // This API has defaults of its own, which the model's generation_config.json must not replace.
  sampling.set_temperature(1);
  sampling.set_top_k(0);
  sampling.set_top_p(1);
  sampling.set_min_p(0);
  sampling.set_repetition_penalty(1);
  for (const Scalar& scalar : kScalars) {
    const auto copy = [&](auto set) { return Copy(body[scalar.name], sampling, set); };
    ABSL_RETURN_IF_ERROR(std::visit(copy, scalar.set));
  }
  if (sampling.has_eta_cutoff()) {
    ABSL_ASSIGN_OR_RETURN(const float eta,
                          ProbabilityOfCutoff(body["eta_cutoff"], sampling.eta_cutoff()));
    sampling.set_eta_cutoff(eta);
  }
  if (sampling.has_epsilon_cutoff()) {
    ABSL_ASSIGN_OR_RETURN(const float epsilon,
                          ProbabilityOfCutoff(body["eps_cutoff"], sampling.epsilon_cutoff()));
    sampling.set_epsilon_cutoff(epsilon);
  }
  return absl::OkStatus();
}

absl::Status ApplyTemperature(const JsonField& range_field, Sampling& sampling) {
  ABSL_ASSIGN_OR_RETURN(const float range, range_field.is_set() ? RequireFloat(range_field) : 0.0F);
  if (range < 0) return range_field.Error("must be at least 0");
  if (sampling.temperature() < kMinTemperature) {
    // Every choice would be the same.
    if (sampling.n() > 1) sampling.set_n(1);
    sampling.set_top_k(0);
    sampling.set_top_p(1);
  } else if (range > 0) {
    sampling.set_dynatemp_min(std::max(0.0F, sampling.temperature() - range));
    sampling.set_dynatemp_max(sampling.temperature() + range);
  }
  return absl::OkStatus();
}

absl::Status ReadLists(const JsonField& body, Sampling& sampling) {
  ABSL_RETURN_IF_ERROR(ReadStrings(body["stop_sequence"], *sampling.mutable_stop()));
  ABSL_ASSIGN_OR_RETURN(const bool single_line, body["singleline"].ValueOr(false));
  if (single_line) sampling.add_stop("\n");
  ABSL_ASSIGN_OR_RETURN(const std::string grammar, body["grammar"].ValueOr<std::string>(""));
  if (!grammar.empty()) sampling.mutable_structured_output()->set_grammar(grammar);
  if (const JsonField breakers = body["dry_sequence_breakers"]; breakers.is_set()) {
    ABSL_RETURN_IF_ERROR(
        ReadStrings(breakers, *sampling.mutable_dry_sequence_breakers()->mutable_values()));
  }
  return ReadLogitBias(body["logit_bias"], sampling);
}

// Top-k and top-p are one stage here. It takes the place of top-p, if that is on: top-k keeps the
// same tokens at any temperature. Stages that have no number go with the nearest that has one.
std::vector<std::string_view> StagesOf(int32_t stage, bool uses_top_p) {
  using Stages = std::vector<std::string_view>;
  switch (stage) {
    case kTopK:
      return uses_top_p ? Stages{} : Stages{"top_p_top_k"};
    case kTopA:
      return {"top_a"};
    case kTopP:
      return uses_top_p ? Stages{"top_p_top_k", "min_p"} : Stages{"min_p"};
    case kTailFree:
      return {"tfs"};
    case kTypical:
      return {"eta_cutoff", "epsilon_cutoff", "typical_p"};
    case kTemperature:
      return {"temperature", "top_nsigma", "quadratic"};
    default:
      return {"dry", "penalties", "no_repeat_ngram"};
  }
}

absl::Status ReadSamplerOrder(const JsonField& field, Sampling& sampling) {
  std::vector<int32_t> order;
  ABSL_RETURN_IF_ERROR(field.ForEachItem([&](const JsonField& item) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(order.emplace_back(), item.Require<int32_t>());
    return absl::OkStatus();
  }));
  if (order.empty()) return absl::OkStatus();
  // Older clients have no number for the penalty, which then comes first.
  if (std::ranges::count(order, kRepPen) == 0) order.insert(order.begin(), kRepPen);
  constexpr std::array<int32_t, 7> kAll = {kTopK,    kTopA,        kTopP,  kTailFree,
                                           kTypical, kTemperature, kRepPen};
  if (!std::ranges::is_permutation(order, kAll)) {
    return field.Error("must have each of 0 to 6, or of 0 to 5, once");
  }
  for (const int32_t stage : order) {
    for (const std::string_view name : StagesOf(stage, sampling.top_p() < 1)) {
      sampling.add_sampler_priority(name);
    }
  }
  sampling.add_sampler_priority("xtc");
  return absl::OkStatus();
}

absl::Status ReadLengths(const JsonField& body, KoboldCall& call) {
  ABSL_ASSIGN_OR_RETURN(call.max_context_length, body["max_context_length"].Require<int32_t>());
  ABSL_ASSIGN_OR_RETURN(const int32_t max_length, body["max_length"].Require<int32_t>());
  if (max_length >= 1 && max_length <= call.max_context_length) return absl::OkStatus();
  return body["max_length"].Error(
      absl::StrCat("must be between 1 and max_context_length, which is ", call.max_context_length,
                   ", not ", max_length));
}

}  // namespace

absl::StatusOr<KoboldCall> ParseKoboldCall(const JsonField& body, bool stream) {
  ABSL_RETURN_IF_ERROR(RefuseUnsupported(body));
  KoboldCall call;
  ABSL_ASSIGN_OR_RETURN(call.prompt, body["prompt"].Require<std::string>());
  ABSL_ASSIGN_OR_RETURN(call.memory, body["memory"].ValueOr<std::string>(""));
  ABSL_ASSIGN_OR_RETURN(*call.request.mutable_model(), body["model"].ValueOr<std::string>(""));
  ABSL_ASSIGN_OR_RETURN(call.bans_default_bad_words,
                        body["use_default_badwordsids"].ValueOr(false));
  ABSL_ASSIGN_OR_RETURN(call.genkey, ReadGenkey(body));
  ABSL_RETURN_IF_ERROR(ReadLengths(body, call));

  Sampling& sampling = *call.request.mutable_sampling();
  ABSL_RETURN_IF_ERROR(ReadScalars(body, sampling));
  ABSL_RETURN_IF_ERROR(ApplyTemperature(body["dynatemp_range"], sampling));
  ABSL_RETURN_IF_ERROR(ReadLists(body, sampling));
  ABSL_RETURN_IF_ERROR(ReadSamplerOrder(body["sampler_order"], sampling));
  if (stream && sampling.n() > 1) {
    return body["n"].Error("must be 1 in a stream, whose events name no choice");
  }
  return call;
}

absl::StatusOr<std::string> ReadGenkey(const JsonField& body) {
  ABSL_ASSIGN_OR_RETURN(std::string genkey, body["genkey"].ValueOr<std::string>(""));
  if (genkey.size() <= kMaxGenkeyBytes) return genkey;
  return body["genkey"].Error(
      absl::StrCat("has ", genkey.size(), " bytes; the limit is ", kMaxGenkeyBytes));
}

absl::Status WithKoboldName(const absl::Status& error) {
  const std::string_view name = error.message().substr(0, error.message().find(' '));
  for (const auto& [router_name, own_name] : kRenamedFields) {
    if (name != router_name) continue;
    return {error.code(), absl::StrCat(own_name, error.message().substr(name.size()))};
  }
  return error;
}

std::vector<int32_t> DefaultBadWords(const ServedModel& model) {
  const v1::ModelCard& card = model.card();
  if (!card.bad_token_ids().empty()) {
    return {card.bad_token_ids().begin(), card.bad_token_ids().end()};
  }
  const Tokenizer& tokenizer = model.tokenizer();
  const auto pad = tokenizer.named_special_tokens().find("pad_token");
  const bool has_pad = pad != tokenizer.named_special_tokens().end();
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < card.vocab_size(); ++id) {
    const std::string_view bytes = tokenizer.TokenBytes(id);
    const bool has_bracket =
        std::ranges::any_of(bytes, [](char c) { return c == '[' || c == ']'; });
    if ((has_bracket && !(has_pad && bytes == pad->second)) ||
        std::ranges::count(model.eos_token_ids(), id) > 0) {
      ids.push_back(id);
    }
  }
  return ids;
}

absl::StatusOr<int> PromptBudget(const KoboldCall& call, int max_model_len) {
  const int max_length = call.request.sampling().max_tokens();
  if (max_length >= max_model_len) {
    return absl::InvalidArgumentError(
        absl::StrCat("max_length is ", max_length, ", which leaves no room for the prompt in the ",
                     "model's context of ", max_model_len, " tokens"));
  }
  return std::max(1, std::min(call.max_context_length, max_model_len) - max_length);
}

absl::StatusOr<std::vector<int32_t>> CutPrompt(const KoboldCall& call,
                                               std::span<const int32_t> text,
                                               std::span<const int32_t> memory, int budget) {
  if (std::ssize(text) <= budget) return std::vector<int32_t>(text.begin(), text.end());
  const int shared = static_cast<int>(std::ranges::mismatch(text, memory).in1 - text.begin());
  if (shared >= budget && !call.memory.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "memory has ", memory.size(), " tokens, but it and the prompt must fit in the ", budget,
        " that max_length leaves of the context"));
  }
  const int num_first = std::min(shared, budget - 1);
  std::vector<int32_t> kept(text.begin(), text.begin() + num_first);
  kept.insert(kept.end(), text.end() - (budget - num_first), text.end());
  return kept;
}

}  // namespace baton
