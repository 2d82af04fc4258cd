// Turns a stream of tokens into a stream of valid UTF-8, in constant time per token. One
// Detokenizer serves one choice, from one thread at a time.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "router/text/tokenizer.h"

namespace baton {

class Detokenizer {
 public:
  // `tokenizer` must outlive this. SentencePiece-style vocabularies drop the space that opens a
  // text; pass the `prompt` that the output continues (it is not kept), so that its first word
  // keeps the space that parts it from the prompt.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
              std::span<const int32_t> prompt = {});

  // The text that this token completes. The bytes of an unfinished character are held back, and
  // bytes that can be no character become U+FFFD. With `keep`, even a special token is not skipped.
  std::string Push(int32_t token_id, bool keep = false);

  // Ends the stream: U+FFFD if a character is unfinished, or else nothing.
  std::string Finish();

 private:
  // Takes all of `held_` as text, but for the start of a character if `more_may_follow`.
  std::string Release(bool more_may_follow);

  const TokenTable* table_;
  bool skip_special_tokens_;
  bool is_first_token_ = true;
  int spaces_to_strip_;
  // Between calls, at most three bytes.
  std::string held_;
};

}  // namespace baton
