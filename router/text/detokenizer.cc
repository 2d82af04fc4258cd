#include "router/text/detokenizer.h"

#include <cstddef>
#include <utility>

#include "router/text/token_table.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

}  // namespace

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens,
                         std::span<const int32_t> prompt)
    : table_(&tokenizer.token_table()),
      skip_special_tokens_(skip_special_tokens),
      spaces_to_strip_(table_->decoder().strip_leading_spaces) {
  // The prompt matters only until it has opened the text.
  for (const int32_t token_id : prompt) {
    if (!is_first_token_ && spaces_to_strip_ == 0) break;
    Push(token_id);
  }
  held_.clear();
}

std::string Detokenizer::Push(int32_t token_id, bool keep) {
  const TokenTable::Entry* token = table_->Find(token_id);
  if (token == nullptr || (token->special && skip_special_tokens_ && !keep)) return "";
  std::string_view bytes =
      std::exchange(is_first_token_, false) ? token->opening_bytes : token->bytes;
  while (spaces_to_strip_ > 0 && bytes.starts_with(' ')) {
    bytes.remove_prefix(1);
    --spaces_to_strip_;
  }
  if (!bytes.empty()) spaces_to_strip_ = 0;
  held_ += bytes;
  return Release(/*more_may_follow=*/true);
}

std::string Detokenizer::Finish() { return Release(/*more_may_follow=*/false); }

std::string Detokenizer::Release(bool more_may_follow) {
  // As `tokenizers` counts them: one U+FFFD for each byte piece, but otherwise one for all the
  // bytes of a broken character.
  const bool replace_each_byte = table_->decoder().bytes == DecoderSpec::Bytes::kFallback;
  std::string text;
  size_t offset = 0;
  while (offset < held_.size()) {
    const auto [kind, size] = ScanUtf8(std::string_view(held_).substr(offset));
    if (kind == Utf8Prefix::Kind::kIncomplete && more_may_follow) break;
    if (kind == Utf8Prefix::Kind::kCharacter) {
      text.append(held_, offset, size);
      offset += size;
    } else {
      text += kReplacementCharacter;
      offset += replace_each_byte ? 1 : size;
    }
  }
  held_.erase(0, offset);
  return text;
}

}  // namespace baton
