#include "router/sampler_chain.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/message.h"
#include "proto/sampler_chain.h"

namespace baton {
namespace {

constexpr std::array<std::string_view, 4> kDefaultBreakers = {"\n", ":", "\"", "*"};
constexpr size_t kMaxBreakers = 64;
constexpr size_t kMaxBreakerBytes = 256;
constexpr int kMirostatVersion = 2;

v1::SamplerChain CopyNumbers(const v1::SamplingParams& params) {
  v1::SamplerChain chain;
  const google::protobuf::Reflection& fields = *v1::SamplingParams::GetReflection();
  for (const SamplerNumber& number : kSamplerNumbers) {
    const auto* field = v1::SamplingParams::descriptor()->FindFieldByName(number.name);
    if (!fields.HasField(params, field)) continue;
    const double value = field->cpp_type() == google::protobuf::FieldDescriptor::CPPTYPE_FLOAT
                             ? double{fields.GetFloat(params, field)}
                             : fields.GetInt32(params, field);
    if (value != number.unset) (*chain.mutable_numbers())[number.name] = value;
  }
  if (params.mirostat_mode() == kMirostatVersion) chain.set_mirostat_mu(2 * params.mirostat_tau());
  return chain;
}

absl::StatusOr<int32_t> FindStage(std::string_view name) {
  for (int32_t stage = 0; stage < std::ssize(kStageNames); ++stage) {
    if (absl::EqualsIgnoreCase(name, kStageNames[stage]) || name == absl::StrCat(stage))
      return stage;
  }
  return absl::InvalidArgumentError(
      absl::StrCat("sampler_priority has the unknown stage \"", name.substr(0, 64),
                   "\"; from 0 on, the stages are ", absl::StrJoin(kStageNames, ", ")));
}

absl::Status AddStages(const v1::SamplingParams& params, v1::SamplerChain& chain) {
  for (const std::string& name : params.sampler_priority()) {
    ABSL_ASSIGN_OR_RETURN(const int32_t stage, FindStage(name));
    chain.add_stages(stage);
  }
  if (chain.stages().empty() && params.temperature_last()) {
    std::vector<int32_t> order = OrderOf(chain);
    std::ranges::stable_partition(
        order, [](int32_t stage) { return kStageNames[stage] != "temperature"; });
    chain.mutable_stages()->Add(order.begin(), order.end());
  }
  return absl::OkStatus();
}

// A breaker stands for every token that contains it or, if none does, for its own last token.
absl::Status AddBreakers(const v1::SamplingParams& params, const Tokenizer& tokenizer,
                         int vocab_size, v1::SamplerChain& chain) {
  std::vector<std::string_view> breakers(kDefaultBreakers.begin(), kDefaultBreakers.end());
  if (params.has_dry_sequence_breakers()) {
    const auto& values = params.dry_sequence_breakers().values();
    breakers.assign(values.begin(), values.end());
  }
  const auto is_odd = [](std::string_view text) {
    return text.empty() || text.size() > kMaxBreakerBytes;
  };
  if (breakers.size() > kMaxBreakers || std::ranges::any_of(breakers, is_odd)) {
    return absl::InvalidArgumentError(absl::StrCat("dry_sequence_breakers must be at most ",
                                                   kMaxBreakers, " strings of 1 to ",
                                                   kMaxBreakerBytes, " bytes"));
  }
  std::set<int32_t> ids;
  for (const std::string_view breaker : breakers) {
    bool found = false;
    for (int32_t id = 0; id < vocab_size; ++id) {
      if (!absl::StrContains(tokenizer.TokenBytes(id), breaker)) continue;
      ids.insert(id);
      found = true;
    }
    if (found) continue;
    ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> own,
                          tokenizer.Encode(breaker, {.add_special_tokens = false}));
    if (!own.empty() && own.back() < vocab_size) ids.insert(own.back());
  }
  chain.mutable_dry_breaker_ids()->Add(ids.begin(), ids.end());
  return absl::OkStatus();
}

bool DoesAnything(const v1::SamplerChain& chain) {
  const auto is_on = [&](const SamplerNumber& number) {
    return number.turns_on && chain.numbers().contains(number.name);
  };
  return std::ranges::any_of(kSamplerNumbers, is_on) || chain.has_mirostat_mu() ||
         OrderOf(chain) != OrderOf({});
}

}  // namespace

absl::StatusOr<std::optional<v1::SamplerChain>> ResolveSamplerChain(
    const v1::SamplingParams& params, const Tokenizer& tokenizer, int vocab_size) {
  if (params.mirostat_mode() != 0 && params.mirostat_mode() != kMirostatVersion) {
    return absl::InvalidArgumentError(
        absl::StrCat("mirostat_mode must be 0 or 2, not ", params.mirostat_mode()));
  }
  v1::SamplerChain chain = CopyNumbers(params);
  ABSL_RETURN_IF_ERROR(AddStages(params, chain));
  ABSL_RETURN_IF_ERROR(CheckSamplerChain(chain));
  if (!DoesAnything(chain)) return std::nullopt;
  if (params.dry_multiplier() > 0) {
    ABSL_RETURN_IF_ERROR(AddBreakers(params, tokenizer, vocab_size, chain));
  }
  return chain;
}

}  // namespace baton
