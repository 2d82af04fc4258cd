// Appends log-probabilities to a reply, in the three shapes that OpenAI and vLLM have for them.
// With `as_ids` a token is named "token_id:N" instead of by its text. Safe from any thread.
#pragma once

#include <string>
#include <string_view>

#include "baton/v1/inference.pb.h"
#include "router/generation.h"

namespace baton {

// Counts the characters of a choice's tokens, across its chunks.
class TextOffsets {
 public:
  // Counts the next token, and returns the index of the character in which it starts.
  int Advance(std::string_view token_bytes);

 private:
  // The characters that the tokens have begun, and the bytes that the last one still lacks.
  int num_characters_ = 0;
  int missing_bytes_ = 0;
};

// The prompt that a choice's prompt_logprobs are of, and how many of their alternatives to show.
struct ScoredPrompt {
  const TokenizedPrompt* prompt = nullptr;
  int num_top = 0;
};

void AppendChatLogprobs(const v1::Choice& choice, bool as_ids, std::string& out);

// The tokens of `echo` come first, if it has a prompt.
void AppendCompletionLogprobs(const v1::Choice& choice, ScoredPrompt echo, bool as_ids,
                              TextOffsets& offsets, std::string& out);

// vLLM's: null for the first token, and for each other an object that is keyed by token id.
void AppendPromptLogprobs(const v1::Choice& choice, int num_top, bool as_ids, std::string& out);

}  // namespace baton
