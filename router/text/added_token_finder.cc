#include "router/text/added_token_finder.h"

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "router/text/pattern.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

uint64_t EdgeKey(uint32_t node, char byte) {
  return uint64_t{node} << 8 | static_cast<unsigned char>(byte);
}

bool IsWordCharacterAt(std::string_view text, size_t begin) {
  static const absl::NoDestructor<Pattern> word_character(
      Pattern::Compile({absl::StrCat("[", kWordCharacters, "]"), /*is_regex=*/true}).value());
  size_t end = begin;
  NextCodePoint(text, end);
  std::vector<TextSpan> matches;
  CHECK_OK(word_character->FindAll(text.substr(begin, end - begin), matches));
  return !matches.empty();
}

bool TouchesWord(std::string_view text, size_t begin, size_t end) {
  return (begin > 0 && IsWordCharacterAt(text, PreviousCharacter(text, begin))) ||
         (end < text.size() && IsWordCharacterAt(text, end));
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  for (int32_t index = 0; index < std::ssize(tokens_); ++index) {
    const std::string_view content = tokens_[index].content;
    if (content.empty()) continue;
    is_first_byte_[static_cast<unsigned char>(content.front())] = true;
    uint32_t node = 0;
    for (const char byte : content) {
      const auto [edge, is_new] = edges_.try_emplace(EdgeKey(node, byte), node_tokens_.size());
      if (is_new) node_tokens_.push_back(-1);
      node = edge->second;
    }
    node_tokens_[node] = index;
  }
}

std::vector<TokenOccurrence> AddedTokenFinder::Find(std::string_view text,
                                                    std::string_view plain_mask) const {
  std::vector<TokenOccurrence> found;
  if (tokens_.empty()) return found;
  // Where the white space last swallowed ends, so that no run of it is scanned twice.
  size_t spaces_end = 0;
  for (size_t next = 0; next < text.size();) {
    const bool may_start = is_first_byte_[static_cast<unsigned char>(text[next])];
    const AddedToken* token = may_start ? LongestAt(text, plain_mask, next) : nullptr;
    if (token == nullptr) {
      ++next;
      continue;
    }
    TokenOccurrence occurrence{next, next + token->content.size(), token->id};
    next = occurrence.end;
    if (token->single_word && TouchesWord(text, occurrence.begin, occurrence.end)) continue;

    const size_t previous_end = found.empty() ? 0 : found.back().end;
    if (token->lstrip && previous_end < occurrence.begin) {
      occurrence.begin -=
          TrailingSpaceSize(text.substr(previous_end, occurrence.begin - previous_end));
    }
    if (token->rstrip) {
      spaces_end = std::max(spaces_end, occurrence.end);
      spaces_end += LeadingSpaceSize(text.substr(spaces_end));
      occurrence.end = spaces_end;
    }
    found.push_back(occurrence);
  }
  return found;
}

const AddedToken* AddedTokenFinder::LongestAt(std::string_view text, std::string_view plain_mask,
                                              size_t begin) const {
  const AddedToken* longest = nullptr;
  bool touches_plain = false;
  uint32_t node = 0;
  for (size_t offset = begin; offset < text.size(); ++offset) {
    const auto edge = edges_.find(EdgeKey(node, text[offset]));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (!plain_mask.empty() && plain_mask[offset] != '\0') touches_plain = true;
    if (node_tokens_[node] < 0) continue;
    const AddedToken& token = tokens_[node_tokens_[node]];
    if (!token.special || !touches_plain) longest = &token;
  }
  return longest;
}

}  // namespace baton
