#include "router/choice_plan.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "proto/check_range.h"
#include "proto/sampler_chain.h"

namespace baton {
namespace {

using ::google::protobuf::FieldDescriptor;

// Far beyond any useful value, and keeps a length to this power finite.
constexpr float kMaxLengthPenalty = 10;
constexpr int kAllThatFits = -1;

// Beams are ranked by the model's own probabilities, so only these fields can be honoured.
constexpr std::string_view kBeamFields[] = {"best_of",
                                            "early_stopping",
                                            "ignore_eos",
                                            "include_stop_str_in_output",
                                            "length_penalty",
                                            "logprobs",
                                            "max_tokens",
                                            "n",
                                            "prompt_logprobs",
                                            "seed",
                                            "skip_special_tokens",
                                            "stop",
                                            "stop_token_ids",
                                            "truncate_prompt_tokens",
                                            "use_beam_search"};
constexpr std::string_view kOffAtOne[] = {"repetition_penalty", "top_p"};

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Clients send every sampler's default, whether or not their user has touched it.
bool AsksForNothing(const v1::SamplingParams& params, const FieldDescriptor& field) {
  if (field.is_repeated()) return false;
  const SamplerNumber* number = FindSamplerNumber(field.name());
  if (number != nullptr && !number->turns_on) return true;
  if (field.cpp_type() == FieldDescriptor::CPPTYPE_INT32) {
    return v1::SamplingParams::GetReflection()->GetInt32(params, &field) <= 0;
  }
  if (field.cpp_type() != FieldDescriptor::CPPTYPE_FLOAT) return false;
  const float value = v1::SamplingParams::GetReflection()->GetFloat(params, &field);
  if (number != nullptr) return value == number->unset;
  if (field.name() == "temperature") return value == 0 || value == 1;
  return value == (std::ranges::count(kOffAtOne, field.name()) > 0 ? 1 : 0);
}

absl::StatusOr<BeamOptions> ResolveBeams(const v1::SamplingParams& params, int width,
                                         const ServedModel& model) {
  std::vector<const FieldDescriptor*> fields;
  v1::SamplingParams::GetReflection()->ListFields(params, &fields);
  for (const FieldDescriptor* field : fields) {
    if (std::ranges::count(kBeamFields, field->name()) == 0 && !AsksForNothing(params, *field)) {
      return Invalid(field->name(), " cannot be used with use_beam_search");
    }
  }
  // A beam's alternatives must hold enough that go on, even if every stop token is among them.
  std::set<int32_t> stops(params.stop_token_ids().begin(), params.stop_token_ids().end());
  if (!params.ignore_eos())
    stops.insert(model.eos_token_ids().begin(), model.eos_token_ids().end());
  const int limit = std::min(kMaxLogprobs, model.card().vocab_size());
  if (width + std::ssize(stops) > limit) {
    return Invalid("use_beam_search takes at most ", limit, " beams and stop tokens together, not ",
                   width, " and ", stops.size());
  }
  const float length_penalty = params.has_length_penalty() ? params.length_penalty() : 1;
  ABSL_RETURN_IF_ERROR(
      CheckRange("length_penalty", length_penalty, -kMaxLengthPenalty, kMaxLengthPenalty));
  return BeamOptions{length_penalty, params.early_stopping()};
}

absl::Status ResolveCandidates(const v1::SamplingParams& params, Delivery delivery,
                               const ServedModel& model, ChoicePlan& plan) {
  // 1 is OpenAI's default, which clients send with any n.
  const bool has_best_of = params.has_best_of() && params.best_of() != 1;
  plan.num_candidates = has_best_of ? params.best_of() : plan.num_choices;
  ABSL_RETURN_IF_ERROR(CheckRange("best_of", plan.num_candidates, plan.num_choices, kMaxChoices));
  if (params.use_beam_search()) {
    if (delivery == Delivery::kStream) return Invalid("use_beam_search cannot be streamed");
    ABSL_ASSIGN_OR_RETURN(plan.beam_search, ResolveBeams(params, plan.num_candidates, model));
    return absl::OkStatus();
  }
  if (plan.num_candidates > plan.num_choices && delivery == Delivery::kStream) {
    return Invalid("best_of above n cannot be streamed");
  }
  if (params.has_length_penalty() && params.length_penalty() != 1) {
    return Invalid("length_penalty needs use_beam_search");
  }
  if (params.early_stopping()) return Invalid("early_stopping needs use_beam_search");
  return absl::OkStatus();
}

absl::StatusOr<int> MaxPromptTokens(int requested, int max_tokens, int max_model_len) {
  if (requested >= 1) return requested;
  if (requested != kAllThatFits) {
    return Invalid("truncate_prompt_tokens must be -1 or at least 1, not ", requested);
  }
  // An output that has no limit of its own gets what is left, which is at least one token.
  return max_model_len - (max_tokens < max_model_len ? max_tokens : 1);
}

}  // namespace

absl::StatusOr<PlannedSampling> PlanChoices(const v1::SamplingParams& requested, bool echo,
                                            Delivery delivery, const ServedModel& model) {
  ChoicePlan plan;
  plan.prompt_only = requested.has_max_tokens() && requested.max_tokens() == 0 &&
                     (echo || requested.has_prompt_logprobs());
  v1::SamplingParams params = requested;
  if (plan.prompt_only) params.set_max_tokens(1);
  ABSL_ASSIGN_OR_RETURN(ResolvedSampling sampling, ResolveSampling(params, model));

  plan.num_choices = sampling.num_choices;
  ABSL_RETURN_IF_ERROR(ResolveCandidates(params, delivery, model, plan));
  if (plan.prompt_only) {
    plan.num_candidates = plan.num_choices;
    plan.beam_search.reset();
  }
  if (sampling.sampler.has_logprobs()) {
    plan.logprobs = sampling.sampler.logprobs();
  } else if (plan.num_candidates > plan.num_choices) {
    sampling.sampler.set_logprobs(0);
  }
  if (params.has_prompt_logprobs()) {
    ABSL_RETURN_IF_ERROR(CheckRange("prompt_logprobs", params.prompt_logprobs(), 0, kMaxLogprobs));
    plan.prompt_logprobs = params.prompt_logprobs();
    sampling.sampler.set_prompt_logprobs(params.prompt_logprobs());
  }
  if (params.has_truncate_prompt_tokens()) {
    ABSL_ASSIGN_OR_RETURN(plan.max_prompt_tokens,
                          MaxPromptTokens(params.truncate_prompt_tokens(), sampling.max_tokens,
                                          model.card().max_model_len()));
  }
  return PlannedSampling{std::move(sampling), plan};
}

}  // namespace baton
