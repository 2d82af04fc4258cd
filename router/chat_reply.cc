#include "router/chat_reply.h"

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

absl::StatusOr<std::string> ReadToolName(std::string_view tool_json, std::string_view what) {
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
  if (const Json* strict = FindMember(*function, "strict"); strict != nullptr && *strict != false) {
    return error(
        ".function.strict is not supported, except as false: arguments are not held to "
        "their schema");
  }
  return JsonAs<std::string>(*name, absl::StrCat(what, ".function.name"));
}

absl::StatusOr<ToolOptions> ResolveTools(const v1::ChatRequest& request, const ReplySyntax& syntax,
                                         const ServedModel& model) {
  if (syntax.tool_format == nullptr) {
    const auto append_name = [](std::string* out, const ToolFormat& format) {
      out->append(format.name);
    };
    return absl::InvalidArgumentError(absl::StrCat(
        "tools cannot be used with model \"", model.name(),
        "\": its chat template writes calls in none of the known formats (",
        absl::StrJoin(ToolFormats(), ", ", append_name),
        "). Set tool_choice to \"none\", or serve the model with another --chat-template"));
  }
  const bool parallel = !request.has_parallel_tool_calls() || request.parallel_tool_calls();
  ToolOptions options{.format = syntax.tool_format, .parallel = parallel && syntax.parallel_calls};
  const auto& tools = request.conversation().tools_json();
  for (int i = 0; i < tools.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(std::string name, ReadToolName(tools[i], absl::StrCat("tools[", i, "]")));
    options.names.insert(std::move(name));
  }
  return options;
}

}  // namespace

absl::StatusOr<ChatReplyOptions> ResolveChatReply(const v1::ChatRequest& request,
                                                  const ReplySyntax& syntax,
                                                  const ServedModel& model) {
  if (!v1::ToolChoice_IsValid(request.tool_choice())) {
    return absl::InvalidArgumentError(
        absl::StrCat("tool_choice has the unknown value ", int{request.tool_choice()}));
  }
  ChatReplyOptions options{.reasoning = syntax.reasoning};
  const auto keep = [&](std::string_view marker) {
    for (const TokenOccurrence& token : model.tokenizer().FindSpecialTokens(marker)) {
      options.marker_token_ids.push_back(token.id);
    }
  };
  if (syntax.reasoning != Reasoning::kNone) {
    keep(kThinkOpener);
    keep(kThinkCloser);
  }
  if (!request.conversation().tools_json().empty() &&
      request.tool_choice() != v1::TOOL_CHOICE_NONE) {
    ABSL_ASSIGN_OR_RETURN(options.tools, ResolveTools(request, syntax, model));
    keep(syntax.tool_format->opener);
    keep(syntax.tool_format->closer);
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
