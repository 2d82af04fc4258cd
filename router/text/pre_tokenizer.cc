#include "router/text/pre_tokenizer.h"

#include <utility>
#include <variant>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

using Behavior = pre_tokenize::Split::Behavior;

// Whether a stretch of text continues the word that the stretch before it is in.
bool JoinsPrevious(Behavior behavior, bool previous_is_delimiter, bool is_delimiter) {
  switch (behavior) {
    case Behavior::kMergedWithPrevious:
      return is_delimiter && !previous_is_delimiter;
    case Behavior::kMergedWithNext:
      return previous_is_delimiter && !is_delimiter;
    case Behavior::kContiguous:
      return is_delimiter == previous_is_delimiter;
    case Behavior::kRemoved:
    case Behavior::kIsolated:
      break;
  }
  return false;
}

// Appends the parts of `word` to `parts`. The offsets of `matches` count from the word's start.
void SplitWord(const pre_tokenize::Split& split, TextSpan word, std::span<const TextSpan> matches,
               std::vector<TextSpan>& parts) {
  size_t offset = word.begin;
  bool has_previous = false;
  bool previous_is_delimiter = false;
  const auto add_up_to = [&](size_t end, bool is_match) {
    const bool is_delimiter = is_match != split.invert;
    if (has_previous && JoinsPrevious(split.behavior, previous_is_delimiter, is_delimiter)) {
      parts.back().end = end;
    } else if (!is_delimiter || split.behavior != Behavior::kRemoved) {
      parts.push_back({offset, end});
    }
    offset = end;
    has_previous = true;
    previous_is_delimiter = is_delimiter;
  };
  for (const TextSpan match : matches) {
    if (word.begin + match.begin > offset) add_up_to(word.begin + match.begin, /*is_match=*/false);
    add_up_to(word.begin + match.end, /*is_match=*/true);
  }
  if (offset < word.end) add_up_to(word.end, /*is_match=*/false);
}

absl::Status SplitWords(const pre_tokenize::Split& split, const Pattern& pattern, Words& words) {
  std::vector<TextSpan> parts;
  std::vector<TextSpan> matches;
  for (const TextSpan word : words.spans) {
    ABSL_RETURN_IF_ERROR(pattern.FindAll(words[word], matches));
    SplitWord(split, word, matches, parts);
  }
  std::erase_if(parts, [](TextSpan part) { return part.begin == part.end; });
  words.spans = std::move(parts);
  return absl::OkStatus();
}

// Replaces each word with what `write(word, output)` appends to the output.
template <typename Writer>
void RewriteWords(Words& words, Writer write) {
  std::string text;
  text.reserve(words.text.size());
  for (TextSpan& span : words.spans) {
    const size_t begin = text.size();
    write(words[span], text);
    span = {begin, text.size()};
  }
  words.text = std::move(text);
}

void MarkSpaces(const pre_tokenize::MarkSpaces& mark, bool starts_input, Words& words) {
  using enum pre_tokenize::MarkSpaces::Prepend;
  RewriteWords(words, [&](std::string_view word, std::string& output) {
    const bool wanted =
        mark.prepend == kAlways || (mark.prepend == kFirst && starts_input && output.empty());
    if (wanted && !word.starts_with(' ') && !word.starts_with(mark.marker)) output += mark.marker;
    for (const char byte : word) {
      if (byte == ' ') {
        output += mark.marker;
      } else {
        output += byte;
      }
    }
  });
}

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Create(std::span<const pre_tokenize::Step> steps) {
  PreTokenizer pre_tokenizer;
  if (!steps.empty() && std::holds_alternative<pre_tokenize::MapBytes>(steps.back())) {
    pre_tokenizer.leaves_bytes_unmapped_ = true;
    steps = steps.first(steps.size() - 1);
  }
  for (const pre_tokenize::Step& step : steps) {
    Stage& stage = pre_tokenizer.stages_.emplace_back(step);
    if (const auto* split = std::get_if<pre_tokenize::Split>(&step)) {
      ABSL_ASSIGN_OR_RETURN(stage.pattern, Pattern::Compile(split->pattern));
    }
  }
  return pre_tokenizer;
}

absl::StatusOr<Words> PreTokenizer::Split(std::string_view text, bool starts_input) const {
  if (text.empty()) return Words();
  Words words{std::string(text), {{0, text.size()}}};
  for (const auto& [step, pattern] : stages_) {
    if (const auto* split = std::get_if<pre_tokenize::Split>(&step)) {
      ABSL_RETURN_IF_ERROR(SplitWords(*split, *pattern, words));
      if (words.spans.empty() || words.spans.front().begin > 0) starts_input = false;
    } else if (const auto* mark = std::get_if<pre_tokenize::MarkSpaces>(&step)) {
      MarkSpaces(*mark, starts_input, words);
    } else {
      RewriteWords(words, AppendInByteAlphabet);
    }
  }
  return words;
}

}  // namespace baton
