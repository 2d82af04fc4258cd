#include "worker/engine/speculative_config.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"

namespace baton {
namespace {

constexpr std::string_view kFlag = "--speculative-config";
constexpr std::array<std::string_view, 7> kKeys = {"method",
                                                   "model",
                                                   "revision",
                                                   "num_speculative_tokens",
                                                   "prompt_lookup_min",
                                                   "prompt_lookup_max",
                                                   "disable_by_batch_size"};
constexpr int kMaxSpeculativeTokens = 32;
constexpr int kMaxLookup = 64;
constexpr int kMaxBatchSize = 1 << 20;
constexpr int kDefaultLookupMin = 3;
constexpr int kDefaultLookupMax = 8;

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

absl::StatusOr<std::optional<int>> ReadCount(const Json& config, std::string_view key, int max) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<int> count, OptionalMember<int32_t>(config, key));
  if (!count || (*count >= 1 && *count <= max)) return count;
  return Invalid(key, " must be from 1 to ", max, ", not ", *count);
}

absl::StatusOr<std::string> ReadText(const Json& config, std::string_view key) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<std::string> text,
                        OptionalMember<std::string>(config, key));
  return text.value_or("");
}

absl::Status ReadMethod(const Json& config, SpeculativeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::string method, ReadText(config, "method"));
  ABSL_ASSIGN_OR_RETURN(options.model, ReadText(config, "model"));
  ABSL_ASSIGN_OR_RETURN(options.revision, ReadText(config, "revision"));
  if (method.empty() && options.model.empty()) return Invalid("it needs a method or a model");
  if (method.empty()) method = "draft_model";
  if (method == "draft_model") {
    return options.model.empty() ? Invalid("the method draft_model needs a model")
                                 : absl::OkStatus();
  }
  if (method != "ngram") return Invalid("method must be ngram or draft_model, not ", method);
  if (options.model.empty() && options.revision.empty()) return absl::OkStatus();
  return Invalid("the method ngram takes no model or revision");
}

absl::Status ReadLookup(const Json& config, SpeculativeOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<int> min,
                        ReadCount(config, "prompt_lookup_min", kMaxLookup));
  ABSL_ASSIGN_OR_RETURN(const std::optional<int> max,
                        ReadCount(config, "prompt_lookup_max", kMaxLookup));
  if ((min || max) && !options.model.empty()) {
    return Invalid("prompt_lookup_min and prompt_lookup_max are for the method ngram");
  }
  options.prompt_lookup_max = max.value_or(std::max(kDefaultLookupMax, min.value_or(0)));
  options.prompt_lookup_min = min.value_or(std::min(kDefaultLookupMin, options.prompt_lookup_max));
  if (options.prompt_lookup_min <= options.prompt_lookup_max) return absl::OkStatus();
  return Invalid("prompt_lookup_min is more than prompt_lookup_max");
}

absl::StatusOr<SpeculativeOptions> ReadOptions(const Json& config) {
  if (!config.is_object()) return Invalid("it must be a JSON object");
  for (const auto& member : config.items()) {
    if (std::ranges::count(kKeys, member.key()) > 0) continue;
    return Invalid(member.key(), " is not supported; the keys are ", absl::StrJoin(kKeys, ", "));
  }
  SpeculativeOptions options;
  ABSL_RETURN_IF_ERROR(ReadMethod(config, options));
  ABSL_RETURN_IF_ERROR(ReadLookup(config, options));
  ABSL_ASSIGN_OR_RETURN(options.disable_by_batch_size,
                        ReadCount(config, "disable_by_batch_size", kMaxBatchSize));
  ABSL_ASSIGN_OR_RETURN(const std::optional<int> num_tokens,
                        ReadCount(config, "num_speculative_tokens", kMaxSpeculativeTokens));
  if (!num_tokens) return Invalid("it needs num_speculative_tokens");
  options.num_speculative_tokens = *num_tokens;
  return options;
}

}  // namespace

absl::StatusOr<SpeculativeOptions> ParseSpeculativeConfig(std::string_view text) {
  if (text.empty()) return SpeculativeOptions();
  ABSL_ASSIGN_OR_RETURN(const Json config, ParseJson(text, kFlag));
  absl::StatusOr<SpeculativeOptions> options = ReadOptions(config);
  if (options.ok()) return options;
  return Invalid(kFlag, ": ", options.status().message());
}

}  // namespace baton
