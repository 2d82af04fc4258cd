// Translates the KoboldAI API's request to generate onto the router's messages. docs/kobold.md is
// its manual. Safe from any thread.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "services/http/json_field.h"

namespace baton {

class ServedModel;

struct KoboldCall {
  // All but the prompt and the default bad words, which depend on the model.
  v1::GenerateRequest request;
  // The text is `memory` and then `prompt`, of which only the latter may be cut.
  std::string memory;
  std::string prompt;
  int max_context_length = 0;
  bool bans_default_bad_words = false;
  // May be empty.
  std::string genkey;
};

// INVALID_ARGUMENT names the field at fault. Most ranges are left for the router to check.
absl::StatusOr<KoboldCall> ParseKoboldCall(const JsonField& body, bool stream);

// The `genkey` of any request; empty if there is none.
absl::StatusOr<std::string> ReadGenkey(const JsonField& body);

// An error of the router about a sampling field, under the name that this API has for it.
absl::Status WithKoboldName(const absl::Status& error);

// The config's bad words; without any, the tokens that have a square bracket or end a sequence.
std::vector<int32_t> DefaultBadWords(const ServedModel& model);

// How many tokens the prompt may have, beside the output.
absl::StatusOr<int> PromptBudget(const KoboldCall& call, int max_model_len);

// Cuts `text` to `budget` tokens. It keeps its last ones, and the start that it shares with
// `memory`, which has BOS even if the call has no memory.
absl::StatusOr<std::vector<int32_t>> CutPrompt(const KoboldCall& call,
                                               std::span<const int32_t> text,
                                               std::span<const int32_t> memory, int budget);

}  // namespace baton
