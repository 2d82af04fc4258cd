// Renders templates for the tests that compare with jinja2 and transformers. Each line of standard
// input is a JSON request, and each line of output is {"text": ...} or {"error": ...}. A request
// has "template", "now" in Unix seconds, and either "variables", or "special_tokens" and
// "conversation" (in Protobuf's JSON form).
#include <iostream>
#include <map>
#include <string>

#include "absl/status/status_macros.h"
#include "google/protobuf/json/json.h"
#include "proto/json.h"
#include "router/text/chat_template.h"
#include "router/text/jinja/template.h"

namespace baton {
namespace {

absl::StatusOr<std::string> Render(const std::string& line) {
  ABSL_ASSIGN_OR_RETURN(const Json request, ParseJson(line, "the request"));
  const auto source = request.at("template").get<std::string>();
  const absl::Time now = absl::FromUnixSeconds(request.at("now").get<int64_t>());
  if (const Json* json = FindMember(request, "variables")) {
    jinja::Budget budget;
    const jinja::Value variables = jinja::FromJson(*json, jinja::Origin::kTyped, budget);
    ABSL_ASSIGN_OR_RETURN(const jinja::Template program, jinja::Template::Compile(source));
    ABSL_ASSIGN_OR_RETURN(const jinja::Text text, program.Render(variables.dict(), now));
    return std::string(text.view());
  }

  v1::TextAssets assets;
  assets.set_chat_template(source);
  v1::Conversation conversation;
  ABSL_RETURN_IF_ERROR(google::protobuf::json::JsonStringToMessage(
      DumpJson(request.at("conversation")), &conversation));
  const auto tokens = request.at("special_tokens").get<std::map<std::string, std::string>>();
  ABSL_ASSIGN_OR_RETURN(const ChatTemplate chat_template, ChatTemplate::Create(assets, tokens));
  ABSL_ASSIGN_OR_RETURN(const RenderedChat chat, chat_template.Render(conversation, now));
  return chat.text;
}

}  // namespace
}  // namespace baton

int main() {
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> text = baton::Render(line);
    baton::Json reply;
    reply[text.ok() ? "text" : "error"] = text.ok() ? *text : std::string(text.status().message());
    std::cout << baton::DumpJson(reply) << '\n' << std::flush;
  }
}
