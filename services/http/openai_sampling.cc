#include "services/http/openai_sampling.h"

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "proto/sampler_table.h"
#include "services/http/message_fields.h"

namespace baton {
namespace {

using Sampling = v1::SamplingParams;

template <typename T>
struct Scalar {
  std::string_view name;
  void (Sampling::*set)(T);
};

constexpr Scalar<float> kFloats[] = {
    {"temperature", &Sampling::set_temperature},
    {"top_p", &Sampling::set_top_p},
    {"min_p", &Sampling::set_min_p},
    {"repetition_penalty", &Sampling::set_repetition_penalty},
    {"frequency_penalty", &Sampling::set_frequency_penalty},
    {"presence_penalty", &Sampling::set_presence_penalty},
};

// Of two names for one field, the second wins. kSamplerNumbers are read after these.
constexpr Scalar<int32_t> kIntegers[] = {
    {"top_k", &Sampling::set_top_k},
    {"n", &Sampling::set_n},
    {"min_tokens", &Sampling::set_min_tokens},
    {"max_tokens", &Sampling::set_max_tokens},
    {"max_completion_tokens", &Sampling::set_max_tokens},
    {"dry_penalty_last_n", &Sampling::set_dry_range},
    {"mirostat_mode", &Sampling::set_mirostat_mode},
};

constexpr Scalar<bool> kSwitches[] = {
    {"ignore_eos", &Sampling::set_ignore_eos},
    {"skip_special_tokens", &Sampling::set_skip_special_tokens},
    {"include_stop_str_in_output", &Sampling::set_include_stop_str_in_output},
    {"temperature_last", &Sampling::set_temperature_last},
};

template <typename T>
absl::Status CopyAll(const JsonField& body, std::span<const Scalar<T>> fields, Sampling& sampling) {
  for (const auto& [name, set] : fields) ABSL_RETURN_IF_ERROR(Copy(body[name], sampling, set));
  return absl::OkStatus();
}

absl::Status ReadSamplerNumbers(const JsonField& body, Sampling& sampling) {
  const google::protobuf::Reflection& fields = *Sampling::GetReflection();
  for (const SamplerNumber& number : kSamplerNumbers) {
    const JsonField given = body[number.name];
    if (!given.is_set()) continue;
    const auto* field = Sampling::descriptor()->FindFieldByName(number.name);
    if (field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_FLOAT) {
      ABSL_ASSIGN_OR_RETURN(const float value, RequireFloat(given));
      fields.SetFloat(&sampling, field, value);
    } else {
      ABSL_ASSIGN_OR_RETURN(const int32_t value, given.Require<int32_t>());
      fields.SetInt32(&sampling, field, value);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadStops(const JsonField& field, Sampling& sampling) {
  if (!field.is_set() || field.value().is_array())
    return ReadStrings(field, *sampling.mutable_stop());
  ABSL_ASSIGN_OR_RETURN(*sampling.add_stop(), field.Require<std::string>());
  return absl::OkStatus();
}

// Each stage is a name or a number.
absl::Status ReadStageOrder(const JsonField& body, Sampling& sampling) {
  const JsonField order =
      body[body["sampler_priority"].is_set() ? "sampler_priority" : "sampler_order"];
  return order.ForEachItem([&](const JsonField& stage) -> absl::Status {
    if (stage.is_set() && stage.value().is_number()) {
      ABSL_ASSIGN_OR_RETURN(const int32_t number, stage.Require<int32_t>());
      sampling.add_sampler_priority(absl::StrCat(number));
    } else {
      ABSL_ASSIGN_OR_RETURN(*sampling.add_sampler_priority(), stage.Require<std::string>());
    }
    return absl::OkStatus();
  });
}

absl::Status ReadTokenSets(const JsonField& body, Sampling& sampling) {
  ABSL_RETURN_IF_ERROR(ReadTokenIds(body["stop_token_ids"], *sampling.mutable_stop_token_ids()));
  ABSL_RETURN_IF_ERROR(
      ReadTokenIds(body["custom_token_bans"], *sampling.mutable_custom_token_bans()));
  const JsonField allowed = body["allowed_token_ids"];
  ABSL_RETURN_IF_ERROR(ReadTokenIds(allowed, *sampling.mutable_allowed_token_ids()));
  // In the message, none means all.
  if (allowed.is_set() && allowed.value().empty()) return allowed.Error("must not be empty");
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadLogitBias(const JsonField& field, Sampling& sampling) {
  return field.ForEachMember([&](std::string_view key, const JsonField& bias) -> absl::Status {
    int32_t token_id = 0;
    if (!absl::SimpleAtoi(key, &token_id)) return bias.Error("is not keyed by a token id");
    ABSL_ASSIGN_OR_RETURN((*sampling.mutable_logit_bias())[token_id], RequireFloat(bias));
    return absl::OkStatus();
  });
}

absl::Status ReadSampling(const JsonField& body, Sampling& sampling) {
  ABSL_RETURN_IF_ERROR(CopyAll<float>(body, kFloats, sampling));
  ABSL_RETURN_IF_ERROR(CopyAll<int32_t>(body, kIntegers, sampling));
  ABSL_RETURN_IF_ERROR(CopyAll<bool>(body, kSwitches, sampling));
  ABSL_RETURN_IF_ERROR(ReadSamplerNumbers(body, sampling));
  ABSL_RETURN_IF_ERROR(Copy(body["seed"], sampling, &Sampling::set_seed));
  ABSL_RETURN_IF_ERROR(ReadStops(body["stop"], sampling));
  ABSL_RETURN_IF_ERROR(ReadTokenSets(body, sampling));
  ABSL_RETURN_IF_ERROR(ReadLogitBias(body["logit_bias"], sampling));
  ABSL_RETURN_IF_ERROR(ReadStageOrder(body, sampling));
  if (const JsonField breakers = body["dry_sequence_breakers"]; breakers.is_set()) {
    ABSL_RETURN_IF_ERROR(
        ReadStrings(breakers, *sampling.mutable_dry_sequence_breakers()->mutable_values()));
  }
  // The router's error would name max_tokens, which this caller did not send.
  if (const JsonField limit = body["max_completion_tokens"];
      limit.is_set() && sampling.max_tokens() < 1) {
    return limit.Error("must be at least 1");
  }
  return absl::OkStatus();
}

}  // namespace baton
