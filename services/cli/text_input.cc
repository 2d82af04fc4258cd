#include "services/cli/text_input.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "router/text/tokenizer.h"
#include "services/cli/model_setup.h"
#include "worker/checkpoint/model_card.h"

namespace baton {
namespace {

// A pipe has no telling name, so the first line is asked too.
bool IsJsonLines(std::string_view path, std::string_view contents) {
  for (const char* end : {".jsonl", ".ndjson", ".json"}) {
    if (absl::EndsWithIgnoreCase(path, end)) return true;
  }
  contents = absl::StripLeadingAsciiWhitespace(contents);
  return contents.starts_with('{') && ParseJson(contents.substr(0, contents.find('\n')), "").ok();
}

absl::StatusOr<std::string> JoinRecords(std::string_view path, std::string_view contents) {
  std::string text;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(contents, '\n')) {
    const std::string what = absl::StrCat("--text: line ", ++number, " of ", path);
    if (absl::StripAsciiWhitespace(line).empty()) continue;
    ABSL_ASSIGN_OR_RETURN(const Json record, ParseJson(line, what),
                          _ << "JSON Lines has one whole object on each line");
    const Json* field = record.is_string() ? &record : FindMember(record, "text");
    if (field == nullptr || !field->is_string()) {
      return absl::InvalidArgumentError(absl::StrCat(what, R"( has no string called "text")"));
    }
    absl::StrAppend(&text, text.empty() ? "" : "\n\n", field->get_ref<const std::string&>());
  }
  return text;
}

}  // namespace

absl::StatusOr<std::string> ReadText(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(std::string contents, ReadFlagFile("--text", path));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &contents);
  if (IsJsonLines(path, contents)) return JoinRecords(path, contents);
  return std::string(absl::StripSuffix(contents, "\n"));
}

absl::StatusOr<TokenizedText> TokenizeText(const std::filesystem::path& model, int vocab_size,
                                           std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const v1::TextAssets assets, ReadTextAssets(model));
  LOG_IF(WARNING, assets.tokenizer_json().empty())
      << "The model has no tokenizer, so each byte of the text is a token";
  ABSL_ASSIGN_OR_RETURN(const std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Create(assets));
  const std::pair<size_t, size_t> all[] = {{0, text.size()}};
  TokenizedText result;
  ABSL_ASSIGN_OR_RETURN(result.tokens, tokenizer->Encode(text, {.plain_ranges = all}));
  if (result.tokens.empty()) return result;
  ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> added, tokenizer->Encode(""));
  if (!added.empty() && added.front() == result.tokens.front()) result.bos_token = added.front();
  if (const int32_t highest = std::ranges::max(result.tokens); highest >= vocab_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("the text has the token ", highest, ", but the model has only ", vocab_size));
  }
  return result;
}

absl::StatusOr<int> ChooseChunkSize(std::optional<int> ctx_size, int least, int max_context,
                                    const std::string& path, int64_t num_tokens) {
  if (ctx_size > max_context) {
    return absl::InvalidArgumentError(absl::StrCat("--ctx-size ", ctx_size.value_or(0),
                                                   " is more than the model's context of ",
                                                   max_context, " tokens"));
  }
  const int64_t fitting = std::min<int64_t>({kDefaultChunkTokens, max_context, num_tokens});
  const int size = std::max<int>(ctx_size.value_or(fitting), least);
  if (num_tokens < size) {
    return absl::InvalidArgumentError(
        absl::StrCat("--text: ", path, " has ", num_tokens, " tokens, and one chunk takes ", size));
  }
  return size;
}

}  // namespace baton
