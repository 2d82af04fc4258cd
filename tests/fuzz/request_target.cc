// A request's way from its bytes to what a worker is sent, through each protocol.
#include <cmath>
#include <string>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "google/protobuf/util/json_util.h"
#include "router/prepare.h"
#include "services/http/kobold_request.h"
#include "services/http/openai_request.h"
#include "tests/fuzz/targets.h"
#include "tests/router/test_models.h"

namespace baton {
namespace {

constexpr int kContext = 2048;
constexpr std::string_view kTemplate = R"({{ tools | tojson }}{% for m in messages %}
{{ m.role }}: {{ m.content }}{% for call in m.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %})";

const ServedModel& Model() {
  static const auto model = [] {
    v1::ModelCard card = ByteModelCard();
    card.set_max_model_len(kContext);
    card.mutable_text()->set_chat_template(kTemplate);
    return ServedModel::Load(card).value();
  }();
  return *model;
}

// Workers index by these numbers.
void CheckFitsModel(const v1::Submit& submit) {
  const auto check_id = [](int32_t id) { CHECK(id >= 0 && id < Model().card().vocab_size()); };
  CHECK(!submit.token_ids().empty());
  CHECK_GE(submit.max_tokens(), 0);
  CHECK_LE(submit.num_prompt_tokens() + int64_t{submit.max_tokens()}, kContext);
  for (const int32_t id : submit.token_ids()) check_id(id);
  for (const int32_t id : submit.stop_token_ids()) check_id(id);
  for (const auto& [id, bias] : submit.sampler().logit_bias()) {
    check_id(id);
    CHECK(std::isfinite(bias));
  }
  CHECK(std::isfinite(submit.sampler().temperature()));
}

template <typename Request>
absl::Status Prepare(const Request& request) {
  ABSL_ASSIGN_OR_RETURN(const PreparedRequest prepared,
                        Preparer(Model(), true).Prepare(request, Delivery::kWhole));
  CHECK(!prepared.prompts.empty());
  for (const PreparedPrompt& prompt : prepared.prompts) CheckFitsModel(prompt.job.submit);
  return absl::OkStatus();
}

template <typename Request>
absl::Status Prepare(const absl::StatusOr<OpenAiCall<Request>>& call) {
  return call.ok() ? Prepare(call->request) : call.status();
}

template <typename Request>
absl::Status Answer(const absl::StatusOr<Request>& request) {
  return request.ok() ? Preparer(Model(), true).Answer(*request).status() : request.status();
}

// Protobuf's JSON can spell all that its binary form can, such as NaN.
template <typename Request>
absl::Status PrepareMessage(const std::string& json) {
  Request request;
  if (!google::protobuf::util::JsonStringToMessage(json, &request).ok()) {
    return absl::InvalidArgumentError("not a message");
  }
  return Prepare(request);
}

absl::Status PrepareKobold(const Json& body) {
  ABSL_ASSIGN_OR_RETURN(KoboldCall call, ParseKoboldCall(JsonField(body), /*stream=*/false));
  ABSL_ASSIGN_OR_RETURN(const int budget, PromptBudget(call, kContext));
  ABSL_ASSIGN_OR_RETURN(const auto text, Model().tokenizer().Encode(call.memory + call.prompt));
  ABSL_ASSIGN_OR_RETURN(const auto memory, Model().tokenizer().Encode(call.memory));
  ABSL_ASSIGN_OR_RETURN(const auto prompt, CutPrompt(call, text, memory, budget));
  call.request.mutable_tokens()->mutable_ids()->Assign(prompt.begin(), prompt.end());
  return Prepare(call.request);
}

absl::Status Handle(std::string_view input) {
  ABSL_ASSIGN_OR_RETURN(const Json call, ParseJson(input, "input"));
  if (!call.is_object() || call.empty()) return ParseChatRequest(input).status();
  const std::string& route = call.begin().key();
  const std::string body = DumpJson(call.front());
  if (route == "completions") return Prepare(ParseCompletionRequest(body));
  if (route == "tokenize") return Answer(ParseTokenizeRequest(body));
  if (route == "detokenize") return Answer(ParseDetokenizeRequest(body));
  if (route == "kobold") return PrepareKobold(call.front());
  if (route == "Generate") return PrepareMessage<v1::GenerateRequest>(body);
  if (route == "Chat") return PrepareMessage<v1::ChatRequest>(body);
  return Prepare(ParseChatRequest(body));
}

}  // namespace

bool FuzzRequest(std::string_view input) {
  const absl::Status status = Handle(input);
  CHECK(status.ok() || (absl::IsInvalidArgument(status) && !status.message().empty())) << status;
  return status.ok();
}

}  // namespace baton
