#include "services/http/openai_structure.h"

#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "services/http/message_fields.h"

namespace baton {
namespace {

using Output = v1::StructuredOutput;

// Takes at most one constraint, whichever field gives it.
class OutputReader {
 public:
  explicit OutputReader(v1::SamplingParams& sampling) : sampling_(sampling) {}

  // `kind` is a name of vLLM's.
  absl::Status Read(std::string_view kind, const JsonField& field) {
    if (!field.is_set()) return absl::OkStatus();
    if (kind == "json_object") {
      ABSL_ASSIGN_OR_RETURN(const bool wanted, field.Require<bool>());
      return wanted ? ReadObject(field) : absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(Output* const output, Claim(field));
    if (kind == "choice") return ReadStrings(field, *output->mutable_choice()->mutable_values());
    if (kind == "json" && !field.value().is_string()) {
      output->set_json_schema(DumpJson(field.value()));
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(const std::string text, field.Require<std::string>());
    if (kind == "json") output->set_json_schema(text);
    if (kind == "regex") output->set_regex(text);
    if (kind == "grammar") output->set_grammar(text);
    return absl::OkStatus();
  }

  absl::Status ReadResponseFormat(const JsonField& format) {
    if (!format.is_set()) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(const std::string type, format["type"].Require<std::string>());
    if (type == "text") return absl::OkStatus();
    if (type == "json_object") {
      // llama.cpp's clients put a schema here.
      return format["schema"].is_set() ? Read("json", format["schema"]) : ReadObject(format);
    }
    if (type != "json_schema") {
      return format["type"].Error(R"(must be "text", "json_object" or "json_schema")");
    }
    const JsonField schema = format["json_schema"]["schema"];
    return schema.is_set() ? Read("json", schema) : schema.Error("is required");
  }

 private:
  absl::StatusOr<Output*> Claim(const JsonField& field) {
    if (!claimed_by_.empty()) return field.Error(absl::StrCat("cannot be used with ", claimed_by_));
    claimed_by_ = field.path();
    return sampling_.mutable_structured_output();
  }

  absl::Status ReadObject(const JsonField& field) {
    ABSL_ASSIGN_OR_RETURN(Output* const output, Claim(field));
    output->set_json_object(true);
    return absl::OkStatus();
  }

  v1::SamplingParams& sampling_;
  std::string claimed_by_;
};

}  // namespace

absl::Status ReadStructuredOutput(const JsonField& body, v1::SamplingParams& sampling) {
  OutputReader reader(sampling);
  ABSL_RETURN_IF_ERROR(reader.ReadResponseFormat(body["response_format"]));
  for (const std::string_view kind : {"json", "regex", "choice", "grammar"}) {
    ABSL_RETURN_IF_ERROR(reader.Read(kind, body[absl::StrCat("guided_", kind)]));
  }
  return body["structured_outputs"].ForEachMember(
      [&](std::string_view key, const JsonField& field) {
        if (key == "json" || key == "json_object" || key == "regex" || key == "choice" ||
            key == "grammar") {
          return reader.Read(key, field);
        }
        const bool is_off = !field.is_set() || field.value() == false;
        return is_off ? absl::OkStatus() : field.Error("is not supported");
      });
}

absl::Status ReadToolChoice(const JsonField& body, v1::ChatRequest& request) {
  ABSL_RETURN_IF_ERROR(
      Copy(body["parallel_tool_calls"], request, &v1::ChatRequest::set_parallel_tool_calls));
  const JsonField choice = body["tool_choice"];
  if (!choice.is_set() || choice.value() == "auto") return absl::OkStatus();
  request.set_tool_choice(choice.value() == "none" ? v1::TOOL_CHOICE_NONE
                                                   : v1::TOOL_CHOICE_REQUIRED);
  if (choice.value() == "none" || choice.value() == "required") return absl::OkStatus();
  if (!choice["type"].is_set() || choice["type"].value() != "function") {
    return choice.Error(R"(must be "auto", "none", "required" or an object of type "function")");
  }
  const JsonField name = choice["function"]["name"];
  ABSL_ASSIGN_OR_RETURN(*request.mutable_tool_name(), name.Require<std::string>());
  return request.tool_name().empty() ? name.Error("must not be empty") : absl::OkStatus();
}

}  // namespace baton
