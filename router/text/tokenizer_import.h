// Reads Hugging Face tokenizer files into a TokenizerSpec. Safe from any thread.
#pragma once

#include "absl/status/statusor.h"
#include "router/text/tokenizer_spec.h"

namespace baton {

namespace v1 {
class TextAssets;
}  // namespace v1

// tokenizer.json is read as `tokenizers` reads it, but for its truncation and padding, which
// transformers turns off too. The other two files name special tokens and may add tokens, as in
// transformers 5: only the post-processor adds BOS and EOS, whatever add_bos_token says, and
// special_tokens_map.json counts only if tokenizer_config.json has no added_tokens_decoder.
absl::StatusOr<TokenizerSpec> ImportTokenizer(const v1::TextAssets& assets);

}  // namespace baton
