// Writes the messages of inference.proto as the JSON of OpenAI's and vLLM's API. A ReplyWriter
// belongs to one request and one thread at a time; the functions are safe from any thread.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "baton/v1/inference.pb.h"
#include "router/generation.h"
#include "services/http/openai_logprobs.h"

namespace baton {

enum class Endpoint { kChat, kCompletions };

// What a request asked of its reply.
struct ReplyFormat {
  Endpoint endpoint = Endpoint::kChat;
  bool stream = false;
  // A stream ends with a chunk that has usage and no choices.
  bool include_usage = false;
  // With include_usage, every other chunk has the usage so far.
  bool continuous_usage = false;
  bool logprobs = false;
  // Adds token_ids and prompt_token_ids.
  bool token_ids = false;
  // Logprobs name a token "token_id:N" instead of by its text.
  bool tokens_as_ids = false;
  // Whether a chat shows what the model thought.
  bool reasoning = true;
  int choices_per_prompt = 1;
  // If set, logprobs start with the prompt's, with this many alternatives.
  std::optional<int> echo_logprobs;
  // The same for the field of this name.
  std::optional<int> prompt_logprobs;
};

class ReplyWriter {
 public:
  // `created` is in seconds since the Unix epoch.
  ReplyWriter(ReplyFormat format, int64_t created) : format_(format), created_(created) {}

  // Appends the whole reply, or for a stream the events of its next delta: one per choice, and
  // after the delta that has usage, the end of the stream. `prompts` must stay valid for the call.
  void Append(const v1::Completion& completion, std::span<const TokenizedPrompt> prompts,
              std::string& out);

 private:
  // What a choice's later chunks need to know of its earlier ones.
  struct ChoiceState {
    bool started = false;
    TextOffsets offsets;
  };

  std::string Opening(const v1::Completion& completion) const;
  void AppendWhole(const v1::Completion& completion, std::string& out);
  void AppendEvents(const v1::Completion& delta, std::string& out);
  void AppendRoleEvent(const v1::Choice& choice, std::string& out) const;
  void EndEvent(std::string& out) const;
  void AppendChoice(const v1::Choice& choice, std::string& out);
  // What is asked for of the prompt. `choice` is in its first delta.
  void AppendPromptFields(const v1::Choice& choice, std::string& out) const;
  const TokenizedPrompt& PromptOf(const v1::Choice& choice) const;
  ChoiceState& StateOf(const v1::Choice& choice);

  const ReplyFormat format_;
  const int64_t created_;
  // What every event starts with, up to its first choice.
  std::string event_opening_;
  std::vector<ChoiceState> choices_;
  std::span<const TokenizedPrompt> prompts_;
  int num_streamed_tokens_ = 0;
};

// An event that ends a stream in place of a finish reason. `error_json` is an error's whole body.
void AppendErrorEvent(std::string_view error_json, std::string& out);

std::string ModelJson(const v1::Model& model, int64_t created);
std::string ModelListJson(const v1::ListModelsResponse& list, int64_t created);
std::string ReplyJson(const v1::TokenizeResponse& response);
std::string ReplyJson(const v1::DetokenizeResponse& response);

}  // namespace baton
