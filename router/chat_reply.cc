#include "router/chat_reply.h"

#include <initializer_list>
#include <string>
#include <utility>

#include "absl/random/random.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"

namespace baton {
namespace {

// Nine letters and digits: Mistral's templates take no other id back, and the rest take any.
std::string NewCallId() {
  constexpr std::string_view kAlphabet =
      "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  thread_local absl::BitGen random;
  std::string id(9, ' ');
  for (char& letter : id) letter = kAlphabet[absl::Uniform<size_t>(random, 0, kAlphabet.size())];
  return id;
}

absl::StatusOr<ToolSchema> ReadTool(std::string_view tool_json, std::string_view what,
                                    bool must_call) {
  const auto error = [what](std::string_view complaint) {
    return absl::InvalidArgumentError(absl::StrCat(what, complaint));
  };
  ABSL_ASSIGN_OR_RETURN(const Json tool, ParseJson(tool_json, what));
  if (const Json* type = FindMember(tool, "type"); type != nullptr && *type != "function") {
    return error(R"(.type is not supported, except as "function")");
  }
  const Json* function = FindMember(tool, "function");
  const Json* name = function == nullptr ? nullptr : FindMember(*function, "name");
  if (name == nullptr) return error(".function.name is required");
  ToolSchema schema = {.parameters = true, .path = absl::StrCat(what, ".function.parameters")};
  ABSL_ASSIGN_OR_RETURN(schema.name,
                        JsonAs<std::string>(*name, absl::StrCat(what, ".function.name")));
  if (const Json* strict = FindMember(*function, "strict")) {
    ABSL_ASSIGN_OR_RETURN(schema.strict,
                          JsonAs<bool>(*strict, absl::StrCat(what, ".function.strict")));
  }
  if (schema.strict || must_call) {
    const Json* parameters = FindMember(*function, "parameters");
    schema.parameters = parameters != nullptr ? *parameters : Json{{"additionalProperties", false}};
  }
  return schema;
}

absl::Status UnknownToolFormat(const ServedModel& model) {
  const auto append_name = [](std::string* out, const ToolFormat& format) {
    out->append(format.name);
  };
  return absl::InvalidArgumentError(absl::StrCat(
      "tools cannot be used with model \"", model.name(),
      "\": its chat template writes calls in none of the known formats (",
      absl::StrJoin(ToolFormats(), ", ", append_name),
      "). Set tool_choice to \"none\" or \"required\", or serve the model with another "
      "--chat-template"));
}

absl::Status ResolveTools(const v1::ChatRequest& request, const ReplySyntax& syntax,
                          const ServedModel& model, ChatReplyOptions& options) {
  if (syntax.tool_format == nullptr && !options.must_call) return UnknownToolFormat(model);
  const std::string& named = request.tool_name();
  const bool parallel = !request.has_parallel_tool_calls() || request.parallel_tool_calls();
  ToolOptions& tools = options.tools.emplace();
  tools.format = syntax.tool_format != nullptr ? syntax.tool_format : &BareToolFormat();
  tools.parallel = parallel && syntax.parallel_calls && named.empty();
  const auto& given = request.conversation().tools_json();
  for (int i = 0; i < given.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(ToolSchema tool,
                          ReadTool(given[i], absl::StrCat("tools[", i, "]"), options.must_call));
    if (!named.empty() && tool.name != named) continue;
    tools.names.insert(tool.name);
    options.tool_schemas.push_back(std::move(tool));
  }
  if (!tools.names.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      named.empty() ? "tool_choice requires a call, but there are no tools"
                    : absl::StrCat("tool_choice names ", DumpJson(named), ", which is no tool"));
}

void AddSpecialTokens(const Tokenizer& tokenizer, std::initializer_list<std::string_view> markers,
                      std::vector<int32_t>& ids) {
  for (const std::string_view marker : markers) {
    for (const TokenOccurrence& token : tokenizer.FindSpecialTokens(marker))
      ids.push_back(token.id);
  }
}

}  // namespace

std::vector<int32_t> FindMarkerTokens(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  AddSpecialTokens(tokenizer, {kThinkOpener, kThinkCloser}, ids);
  for (const ToolFormat& format : ToolFormats()) {
    AddSpecialTokens(tokenizer, {format.opener, format.closer}, ids);
  }
  return ids;
}

absl::StatusOr<ChatReplyOptions> ResolveChatReply(const v1::ChatRequest& request,
                                                  const ReplySyntax& syntax,
                                                  const ServedModel& model) {
  if (!v1::ToolChoice_IsValid(request.tool_choice())) {
    return absl::InvalidArgumentError(
        absl::StrCat("tool_choice has the unknown value ", int{request.tool_choice()}));
  }
  ChatReplyOptions options{.reasoning = syntax.reasoning,
                           .must_call = request.tool_choice() == v1::TOOL_CHOICE_REQUIRED};
  if (!request.tool_name().empty() && !options.must_call) {
    return absl::InvalidArgumentError("tool_name needs TOOL_CHOICE_REQUIRED");
  }
  if (syntax.reasoning != Reasoning::kNone) {
    AddSpecialTokens(model.tokenizer(), {kThinkOpener, kThinkCloser}, options.marker_token_ids);
  }
  const bool has_tools = !request.conversation().tools_json().empty();
  if (options.must_call || (has_tools && request.tool_choice() != v1::TOOL_CHOICE_NONE)) {
    ABSL_RETURN_IF_ERROR(ResolveTools(request, syntax, model, options));
    const ToolFormat& format = *options.tools.value().format;
    AddSpecialTokens(model.tokenizer(), {format.opener, format.closer}, options.marker_token_ids);
  }
  return options;
}

ChatReplyParser::ChatReplyParser(const ChatReplyOptions& options) : reasoning_(options.reasoning) {
  if (options.tools.has_value()) tools_.emplace(*options.tools);
}

void ChatReplyParser::Push(std::string_view text, v1::Choice& choice) {
  SplitReply reply;
  reasoning_.Push(text, reply);
  Write(reply, /*is_last=*/false, choice);
}

void ChatReplyParser::Finish(v1::Choice& choice) {
  SplitReply reply;
  reasoning_.Finish(reply);
  Write(reply, /*is_last=*/true, choice);
}

void ChatReplyParser::Write(const SplitReply& reply, bool is_last, v1::Choice& choice) {
  if (!reply.reasoning.empty()) choice.mutable_reasoning_content()->append(reply.reasoning);
  if (!tools_.has_value()) {
    choice.mutable_text()->append(reply.answer);
    return;
  }
  ParsedAnswer answer;
  tools_->Push(reply.answer, answer);
  if (is_last) tools_->Finish(answer);
  choice.mutable_text()->append(answer.text);
  for (ParsedAnswer::Call& parsed : answer.calls) {
    v1::ToolCall& call = *choice.add_tool_calls();
    call.set_index(num_calls_++);
    call.set_id(NewCallId());
    call.set_name(std::move(parsed.name));
    call.set_arguments_json(std::move(parsed.arguments));
  }
}

}  // namespace baton
