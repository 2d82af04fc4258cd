#include "router/output_grammar.h"

#include <algorithm>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/grammar.h"
#include "proto/json.h"
#include "router/grammar/ebnf.h"
#include "router/grammar/regex.h"
#include "router/grammar/schema_grammar.h"
#include "router/grammar/text_grammar.h"

namespace baton {
namespace {

using Output = v1::StructuredOutput;

absl::StatusOr<std::string> WriteChoice(const v1::Strings& choices) {
  if (choices.values().empty()) return absl::InvalidArgumentError("choice must not be empty");
  std::vector<std::string> literals;
  for (const std::string& choice : choices.values()) literals.push_back(ebnf::Literal(choice));
  return ebnf::Choice(literals);
}

absl::StatusOr<std::string> WriteAnswer(const Output& output, RuleSet& rules) {
  switch (output.kind_case()) {
    case Output::kJsonObject:
      if (!output.json_object()) break;
      return WriteSchema(true, "json_object", rules, kObjectType);
    case Output::kJsonSchema: {
      ABSL_ASSIGN_OR_RETURN(const Json schema, ParseJson(output.json_schema(), "schema"));
      return WriteSchema(schema, "schema", rules);
    }
    case Output::kRegex: {
      ABSL_ASSIGN_OR_RETURN(const Regex regex,
                            ParseRegex(output.regex(), RegexMatch::kWhole, "regex"));
      return WriteText(regex, rules);
    }
    case Output::kChoice:
      return WriteChoice(output.choice());
    case Output::kGrammar:
      return "root";
    case Output::KIND_NOT_SET:
      break;
  }
  return absl::InvalidArgumentError(
      "structured_output needs one of json_object, json_schema, regex, choice and grammar");
}

absl::StatusOr<std::string> WriteCall(const ToolSchema& tool, const ToolFormat& format,
                                      RuleSet& rules) {
  ABSL_ASSIGN_OR_RETURN(const std::string arguments,
                        WriteSchema(tool.parameters, tool.path, rules, kObjectType));
  const std::string head =
      absl::StrCat(R"({"name": )", DumpJson(tool.name), R"(, ")", format.arguments_key, R"(": )");
  return absl::StrCat(ebnf::Literal(head), " ", arguments, R"( "}")");
}

// What follows the format's opener.
absl::StatusOr<std::string> WriteCallList(const ChatReplyOptions& chat, RuleSet& rules) {
  const ToolOptions& options = chat.tools.value();
  const ToolFormat& format = *options.format;
  std::vector<std::string> calls;
  for (const ToolSchema& tool : chat.tool_schemas) {
    ABSL_ASSIGN_OR_RETURN(calls.emplace_back(), WriteCall(tool, format, rules));
  }
  const std::string call = rules.Add(ebnf::Choice(calls));
  const std::string space = WriteJsonSpace(rules);
  std::string list = absl::StrCat(space, " ", ebnf::Literal(format.list_opener), " ", call);
  if (options.parallel && !format.separator.empty()) {
    absl::StrAppend(&list, " (", ebnf::Literal(format.separator), " ", space, " ", call, ")*");
  }
  if (!format.closer.empty()) absl::StrAppend(&list, " ", space, " ", ebnf::Literal(format.closer));
  return rules.Add(list);
}

// `answer` is what the model may write instead of calls; without it, any text.
absl::StatusOr<std::string> WriteCalls(const ChatReplyOptions& chat,
                                       const std::optional<std::string>& answer, RuleSet& rules) {
  const ToolOptions& options = chat.tools.value();
  const ToolFormat& format = *options.format;
  ABSL_ASSIGN_OR_RETURN(const std::string list, WriteCallList(chat, rules));
  const std::string opener = ebnf::Literal(format.opener);
  std::string calls = absl::StrCat(format.bare ? ebnf::Optional(opener) : opener, " ", list);
  if (options.parallel && format.separator.empty()) {
    calls = absl::StrCat(calls, " (", WriteJsonSpace(rules), " ", calls, ")*");
  }
  if (chat.must_call) return calls;
  if (answer.has_value()) return absl::StrCat("(", calls, " | ", *answer, ")");
  std::string text = rules.Add(absl::StrCat("TagDispatch((", opener, ", ", list, "))"));
  if (!format.bare) return text;
  // Text must not start as a call does.
  const char32_t lead = format.opener.front();
  const CharSet others = CharSet{{0, ' '}, {'{', '{'}, {lead, lead}}.Complement();
  return absl::StrCat("(", calls, " | ", ebnf::AnyOf(others), " ", text, ")");
}

std::string WriteThought(Reasoning reasoning, RuleSet& rules) {
  if (reasoning == Reasoning::kNone) return ebnf::kEmpty;
  const std::string closer = ebnf::Literal(kThinkCloser);
  const std::string text = rules.Add(absl::StrCat("TagDispatch(excludes=(", closer, "))"));
  std::string rest = absl::StrCat(text, " ", closer, R"( "\n"{0,2})");
  if (reasoning == Reasoning::kOpened) return rest;
  return ebnf::Optional(absl::StrCat(ebnf::Literal(kThinkOpener), " ", rest));
}

absl::Status CheckEnding(const v1::SamplingParams& sampling, const ServedModel& model) {
  const auto refuse = [](std::string_view cause) {
    return absl::InvalidArgumentError(absl::StrCat(
        cause, " cannot be used with structured output, or with forced or strict tools"));
  };
  if (sampling.ignore_eos()) return refuse("ignore_eos");
  if (sampling.use_beam_search()) return refuse("use_beam_search");
  if (model.eos_token_ids().empty()) return refuse("a model without an end-of-sequence token");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> WriteOutputGrammar(const v1::SamplingParams& sampling,
                                               const ChatReplyOptions& chat,
                                               const ServedModel& model) {
  const bool has_strict_tool = std::ranges::any_of(chat.tool_schemas, &ToolSchema::strict);
  if (!sampling.has_structured_output() && !chat.must_call && !has_strict_tool) return "";
  ABSL_RETURN_IF_ERROR(CheckEnding(sampling, model));

  const Output& output = sampling.structured_output();
  RuleSet rules(std::string(absl::StripPrefix(output.grammar(), "\xEF\xBB\xBF")));
  std::optional<std::string> answer;
  if (sampling.has_structured_output()) {
    ABSL_ASSIGN_OR_RETURN(answer, WriteAnswer(output, rules));
  }
  if (chat.tools.has_value()) {
    ABSL_ASSIGN_OR_RETURN(answer, WriteCalls(chat, answer, rules));
  }
  const std::string thought = WriteThought(chat.reasoning, rules);
  rules.Define(kGrammarStart, absl::StrCat(thought, " ", answer.value()));
  ABSL_RETURN_IF_ERROR(rules.CheckSize("the structured output"));
  return rules.text();
}

v1::Vocabulary MakeVocabulary(const ServedModel& model) {
  const Tokenizer& tokenizer = model.tokenizer();
  const std::vector<int32_t> markers = FindMarkerTokens(tokenizer);
  v1::Vocabulary vocabulary;
  for (int32_t id = 0; id < std::min(tokenizer.vocab_size(), model.card().vocab_size()); ++id) {
    const bool is_text = !tokenizer.IsSpecial(id) || std::ranges::count(markers, id) > 0;
    vocabulary.add_tokens(is_text ? tokenizer.TokenBytes(id) : "");
  }
  for (const int32_t id : model.eos_token_ids()) vocabulary.add_end_token_ids(id);
  return vocabulary;
}

}  // namespace baton
