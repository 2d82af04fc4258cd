#include "router/text/chat_template.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "router/text/jinja/template.h"

namespace baton {
namespace {

using jinja::Value;
using SpecialTokens = std::map<std::string, std::string>;

// Some templates build a special token around the role, as in "<|" + role + "|>". These roles count
// as the template's own text; any other is the client's.
constexpr std::string_view kStandardRoles[] = {"system", "developer", "user",    "assistant",
                                               "tool",   "function",  "ipython", "observation"};

// The variables that come from the conversation, which template_kwargs cannot replace.
constexpr std::string_view kReservedVariables[] = {"messages", "tools", "add_generation_prompt"};

// A template may quote a whole message in its error, and a gRPC status has little room.
constexpr int kMaxErrorCharacters = 1000;

absl::Status Explain(std::string_view context, const absl::Status& cause) {
  const std::string_view message = cause.message();
  return absl::InvalidArgumentError(absl::StrCat(
      context, ": ", message.substr(0, jinja::OffsetOfCharacter(message, kMaxErrorCharacters))));
}

// Shapes a conversation into the variables that transformers gives a template.
class VariableBuilder {
 public:
  // `absent_content` stands in for the content of a message that only calls tools.
  explicit VariableBuilder(Value absent_content) : absent_content_(std::move(absent_content)) {}

  absl::StatusOr<jinja::Dict> Build(const v1::Conversation& conversation,
                                    const SpecialTokens& special_tokens) {
    jinja::Items messages;
    for (int i = 0; i < conversation.messages_size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(messages.emplace_back(), Message(conversation.messages(i), i));
    }
    jinja::Items tools;
    for (int i = 0; i < conversation.tools_json_size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(tools.emplace_back(), ParseObject(conversation.tools_json(i),
                                                              absl::StrCat("tools[", i, "]")));
    }
    const bool add_generation_prompt =
        !conversation.has_add_generation_prompt() || conversation.add_generation_prompt();

    jinja::Dict variables;
    for (const auto& [name, text] : special_tokens) Set(variables, name, Value::String(text));
    Set(variables, "messages", List(std::move(messages)));
    Set(variables, "tools",
        conversation.tools_json().empty() ? Value::None() : List(std::move(tools)));
    Set(variables, "documents", Value::None());
    Set(variables, "add_generation_prompt", Value::Bool(add_generation_prompt));
    ABSL_RETURN_IF_ERROR(AddKwargs(conversation.template_kwargs_json(), variables));
    if (!budget_.ok()) return Explain("the conversation is too large", budget_.status());
    return variables;
  }

 private:
  static Value Typed(const std::string& text) {
    return Value::String(jinja::Text(text, jinja::Origin::kTyped));
  }

  void Set(jinja::Dict& dict, std::string_view key, Value value) {
    dict.Set(Value::String(key), std::move(value), budget_);
  }

  Value List(jinja::Items items) {
    return Value::Sequence(jinja::Kind::kList, std::move(items), budget_);
  }

  absl::StatusOr<Value> ParseObject(std::string_view text, std::string_view what) {
    ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(text, what));
    if (!json.is_object()) {
      return absl::InvalidArgumentError(absl::StrCat(what, " must be a JSON object"));
    }
    Value object = jinja::FromJson(json, jinja::Origin::kTyped, budget_);
    if (!budget_.ok()) return Explain(absl::StrCat(what, " is too large"), budget_.status());
    return object;
  }

  // A field that is not set is left out, since templates ask whether it is defined.
  absl::StatusOr<Value> Message(const v1::ChatMessage& message, int index) {
    const std::string& role = message.role();
    if (role.empty()) {
      return absl::InvalidArgumentError(absl::StrCat("messages[", index, "].role is missing"));
    }
    jinja::Items calls;
    for (int i = 0; i < message.tool_calls_size(); ++i) {
      const std::string what = absl::StrCat("messages[", index, "].tool_calls[", i, "].arguments");
      ABSL_ASSIGN_OR_RETURN(calls.emplace_back(), ToolCall(message.tool_calls(i), what));
    }
    jinja::Dict fields;
    Set(fields, "role",
        std::ranges::count(kStandardRoles, role) > 0 ? Value::String(role) : Typed(role));
    const bool only_calls = !calls.empty() && !message.has_content();
    Set(fields, "content", only_calls ? absent_content_ : Typed(message.content()));
    if (message.has_reasoning_content()) {
      Set(fields, "reasoning_content", Typed(message.reasoning_content()));
    }
    if (!calls.empty()) Set(fields, "tool_calls", List(std::move(calls)));
    if (!message.tool_call_id().empty()) Set(fields, "tool_call_id", Typed(message.tool_call_id()));
    if (!message.name().empty()) Set(fields, "name", Typed(message.name()));
    return Value::Mapping(std::move(fields), budget_);
  }

  absl::StatusOr<Value> ToolCall(const v1::ToolCall& call, std::string_view what) {
    // Clients send a call without arguments in each of these ways.
    std::string_view text = absl::StripAsciiWhitespace(call.arguments_json());
    if (text.empty() || text == "null") text = "{}";
    ABSL_ASSIGN_OR_RETURN(Value arguments, ParseObject(text, what));
    jinja::Dict function;
    Set(function, "name", Typed(call.name()));
    Set(function, "arguments", std::move(arguments));
    jinja::Dict fields;
    if (!call.id().empty()) Set(fields, "id", Typed(call.id()));
    Set(fields, "type", Value::String("function"));
    Set(fields, "function", Value::Mapping(std::move(function), budget_));
    return Value::Mapping(std::move(fields), budget_);
  }

  absl::Status AddKwargs(std::string_view text, jinja::Dict& variables) {
    if (text.empty() || text == "null") return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const Value kwargs, ParseObject(text, "template_kwargs"));
    for (const auto& [name, value] : kwargs.dict().entries()) {
      if (std::ranges::count(kReservedVariables, name.view()) > 0) {
        return absl::InvalidArgumentError(absl::StrCat("template_kwargs cannot set '", name.view(),
                                                       "'; use the request's own field"));
      }
      variables.Set(name, value, budget_);
    }
    return absl::OkStatus();
  }

  Value absent_content_;
  jinja::Budget budget_;
};

// One Jinja template, with the way it wants a message without content.
struct Variant {
  absl::StatusOr<jinja::Text> Render(const v1::Conversation& conversation,
                                     const SpecialTokens& special_tokens, absl::Time now) const {
    ABSL_ASSIGN_OR_RETURN(const jinja::Dict variables,
                          VariableBuilder(absent_content).Build(conversation, special_tokens));
    absl::StatusOr<jinja::Text> text = program.Render(variables, now);
    if (!text.ok()) return Explain("the chat template refused the conversation", text.status());
    return text;
  }

  jinja::Template program;
  Value absent_content;
  ReplySyntax syntax;
};

// Has a message that only calls a tool both in an earlier turn and in the current one.
v1::Conversation TrialConversation() {
  // Mistral's templates insist on nine characters.
  constexpr std::string_view kCallId = "call00001";
  v1::Conversation conversation;
  conversation.add_tools_json(R"({"type": "function", "function": {"name": "f", "description": "d",
      "parameters": {"type": "object", "properties": {}}}})");
  for (const std::string_view role : {"user", "call", "tool", "assistant", "user", "call"}) {
    v1::ChatMessage& message = *conversation.add_messages();
    if (role == "call") {
      message.set_role("assistant");
      v1::ToolCall& call = *message.add_tool_calls();
      call.set_id(kCallId);
      call.set_name("f");
    } else {
      message.set_role(role);
      message.set_content("text");
      if (role == "tool") message.set_tool_call_id(kCallId);
    }
  }
  return conversation;
}

// Markers in the source would not tell: several formats share Hermes's tags.
ReplySyntax FindSyntax(const Variant& variant, std::string_view source,
                       const SpecialTokens& special_tokens) {
  ReplySyntax syntax;
  if (absl::StrContains(source, kThinkOpener) || absl::StrContains(source, kThinkCloser)) {
    syntax.reasoning = Reasoning::kPossible;
  }
  v1::Conversation conversation = TrialConversation();
  const auto trial = variant.Render(conversation, special_tokens, absl::UnixEpoch());
  if (!trial.ok()) return syntax;
  syntax.tool_format = RecognizeToolFormat(std::string(trial->view()));
  v1::ChatMessage& last = *conversation.mutable_messages()->rbegin();
  *last.add_tool_calls() = v1::ToolCall(last.tool_calls(0));
  syntax.parallel_calls = variant.Render(conversation, special_tokens, absl::UnixEpoch()).ok();
  return syntax;
}

// Some templates need None as the content of a message that only calls tools, and add an empty turn
// or drop the calls otherwise. Others fail on None or print it, and get an empty string instead. A
// trial tells them apart.
absl::StatusOr<Variant> CompileVariant(std::string_view source, std::string_view what,
                                       const SpecialTokens& special_tokens) {
  const auto program = jinja::Template::Compile(absl::StripPrefix(source, "\xEF\xBB\xBF"));
  if (!program.ok()) return Explain(absl::StrCat(what, " is not valid"), program.status());
  const Variant with_none{*program, Value::None()};
  const auto trial = with_none.Render(TrialConversation(), special_tokens, absl::UnixEpoch());
  const bool takes_none = trial.ok() && !absl::StrContains(trial->view(), "None");
  Variant variant = takes_none ? with_none : Variant{*program, Value::String("")};
  variant.syntax = FindSyntax(variant, source, special_tokens);
  return variant;
}

// The sources of a model's templates by name. A lone template is called "default".
absl::StatusOr<std::map<std::string, std::string>> FindSources(const v1::TextAssets& assets,
                                                               const Json& config) {
  std::map<std::string, std::string> sources;
  if (!assets.chat_template().empty()) {
    sources["default"] = assets.chat_template();
    return sources;
  }
  const Json* member = FindMember(config, "chat_template");
  if (member == nullptr) return sources;
  if (member->is_string()) {
    sources["default"] = member->get<std::string>();
    return sources;
  }
  for (const Json& entry : *member) {
    const Json* name = FindMember(entry, "name");
    const Json* source = FindMember(entry, "template");
    if (name == nullptr || source == nullptr || !name->is_string() || !source->is_string()) {
      return absl::InvalidArgumentError(
          "chat_template in tokenizer_config.json must be a string, or a list of objects that each "
          "have a name and a template");
    }
    sources[name->get<std::string>()] = source->get<std::string>();
  }
  return sources;
}

// The same characters from the client do not count, as they may be encoded as plain text.
void EnsurePrefix(std::string_view prefix, RenderedChat& chat) {
  const bool is_typed = !chat.typed_ranges.empty() && chat.typed_ranges[0].first < prefix.size();
  if (chat.text.starts_with(prefix) && !is_typed) return;
  chat.text.insert(0, prefix);
  for (auto& [begin, end] : chat.typed_ranges) {
    begin += prefix.size();
    end += prefix.size();
  }
}

absl::StatusOr<RenderedChat> RenderTurn(const Variant& variant,
                                        const v1::Conversation& conversation,
                                        const SpecialTokens& special_tokens, absl::Time now) {
  ABSL_ASSIGN_OR_RETURN(const jinja::Text text, variant.Render(conversation, special_tokens, now));
  RenderedChat chat{std::string(text.view()), text.typed_ranges(), variant.syntax};
  // A tag that the client typed opens nothing.
  const size_t own_text = chat.typed_ranges.empty() ? 0 : chat.typed_ranges.back().second;
  if (absl::StripTrailingAsciiWhitespace(text.view().substr(own_text)).ends_with(kThinkOpener)) {
    chat.syntax.reasoning = Reasoning::kOpened;
  }
  return chat;
}

absl::StatusOr<bool> ContinuesFinalMessage(const v1::Conversation& conversation) {
  if (conversation.template_kwargs_json().empty()) return false;
  ABSL_ASSIGN_OR_RETURN(const Json kwargs,
                        ParseJson(conversation.template_kwargs_json(), "template_kwargs"));
  ABSL_ASSIGN_OR_RETURN(const auto value, OptionalMember<bool>(kwargs, kContinueFinalMessage));
  return value.value_or(false);
}

// Marks the end of the last message, and cuts the prompt there.
absl::StatusOr<RenderedChat> RenderUnfinishedTurn(const Variant& variant,
                                                  v1::Conversation conversation,
                                                  const SpecialTokens& special_tokens,
                                                  absl::Time now) {
  constexpr std::string_view kMark = "BATON_END_OF_FINAL_MESSAGE";
  if (conversation.add_generation_prompt()) {
    return absl::InvalidArgumentError(
        absl::StrCat(kContinueFinalMessage, " and add_generation_prompt cannot both be true"));
  }
  conversation.set_add_generation_prompt(false);
  v1::ChatMessage& last = *conversation.mutable_messages()->rbegin();
  const std::string content = last.content();
  last.set_content(absl::StrCat(content, kMark, " "));
  ABSL_ASSIGN_OR_RETURN(RenderedChat chat, RenderTurn(variant, conversation, special_tokens, now));
  const size_t mark = chat.text.rfind(kMark);
  if (mark == std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat(
        kContinueFinalMessage, " cannot be used: the chat template leaves the last message out"));
  }
  const bool trims = chat.text[mark + kMark.size()] != ' ';
  chat.text.resize(mark);
  if (trims) absl::StripTrailingAsciiWhitespace(&chat.text);
  const size_t size = chat.text.size();
  std::erase_if(chat.typed_ranges, [size](const auto& range) { return range.first >= size; });
  for (auto& [begin, end] : chat.typed_ranges) end = std::min(end, size);

  if (chat.syntax.reasoning != Reasoning::kNone && !content.empty()) {
    const bool is_thinking = absl::StripLeadingAsciiWhitespace(content).starts_with(kThinkOpener) &&
                             !absl::StrContains(content, kThinkCloser);
    chat.syntax.reasoning = is_thinking ? Reasoning::kOpened : Reasoning::kNone;
  }
  return chat;
}

}  // namespace

struct ChatTemplate::Compiled {
  SpecialTokens special_tokens;
  std::optional<Variant> by_default;
  std::optional<Variant> for_tools;
  // What every chat starts with, whether or not the template writes it: a GGUF model's BOS.
  std::string prefix;
};

ChatTemplate::ChatTemplate(std::shared_ptr<const Compiled> compiled)
    : compiled_(std::move(compiled)) {}

absl::StatusOr<ChatTemplate> ChatTemplate::Create(const v1::TextAssets& assets,
                                                  const SpecialTokens& special_tokens) {
  Json config = Json::object();
  if (const std::string& text = assets.tokenizer_config_json(); !text.empty()) {
    ABSL_ASSIGN_OR_RETURN(config, ParseJson(text, "tokenizer_config.json"));
  }
  ABSL_ASSIGN_OR_RETURN(const auto sources, FindSources(assets, config));
  auto compiled = std::make_shared<Compiled>(Compiled{special_tokens});
  // Not a field of transformers'.
  if (const Json* prefix = FindMember(config, "chat_prefix")) {
    ABSL_ASSIGN_OR_RETURN(compiled->prefix, JsonAs<std::string>(*prefix, "chat_prefix"));
  }
  for (const auto& [name, source] : sources) {
    if (source.empty()) continue;
    if (name == "default") {
      ABSL_ASSIGN_OR_RETURN(compiled->by_default,
                            CompileVariant(source, "the chat template", special_tokens));
    } else if (name == "tool_use") {
      ABSL_ASSIGN_OR_RETURN(compiled->for_tools,
                            CompileVariant(source, "the tool_use chat template", special_tokens));
    }
  }
  return ChatTemplate(std::move(compiled));
}

absl::StatusOr<RenderedChat> ChatTemplate::Render(const v1::Conversation& conversation,
                                                  absl::Time now) const {
  const bool use_tools = !conversation.tools_json().empty() && compiled_->for_tools.has_value();
  const std::optional<Variant>& variant = use_tools ? compiled_->for_tools : compiled_->by_default;
  if (!variant.has_value()) {
    return absl::InvalidArgumentError(
        "this model has no default chat template; send a plain prompt, or serve the model with "
        "--chat-template");
  }
  if (conversation.messages().empty()) {
    return absl::InvalidArgumentError("messages must not be empty");
  }
  const SpecialTokens& tokens = compiled_->special_tokens;
  ABSL_ASSIGN_OR_RETURN(const bool continues, ContinuesFinalMessage(conversation));
  ABSL_ASSIGN_OR_RETURN(RenderedChat chat,
                        continues ? RenderUnfinishedTurn(*variant, conversation, tokens, now)
                                  : RenderTurn(*variant, conversation, tokens, now));
  EnsurePrefix(compiled_->prefix, chat);
  return chat;
}

}  // namespace baton
