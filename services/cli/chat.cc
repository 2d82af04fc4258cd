// `baton chat`: a conversation at a terminal, or one answer to an argument or a pipe.
#include <unistd.h>

#include <iostream>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "baton/v1/inference.grpc.pb.h"
#include "grpcpp/grpcpp.h"
#include "services/cli/commands.h"
#include "services/cli/console.h"
#include "services/grpc/channel.h"

namespace baton {
namespace {

constexpr absl::Duration kConnectTimeout = absl::Seconds(10);

// A conversation with one model, and its history.
class Chat {
 public:
  Chat(const ChatCommand& command, const Dialer& dialer)
      : command_(command),
        dialer_(dialer),
        stub_(v1::Inference::NewStub(dialer.Open(command.target))) {
    v1::SamplingParams& sampling = *request_.mutable_sampling();
    if (command.temperature) sampling.set_temperature(*command.temperature);
    if (command.max_tokens) sampling.set_max_tokens(*command.max_tokens);
    if (command.seed) sampling.set_seed(*command.seed);
    request_.set_model(command.model);
    Clear();
  }

  // Finds out early whether there is anyone to talk to.
  absl::Status Connect() {
    grpc::ClientContext context;
    dialer_.Authorize(context);
    context.set_deadline(absl::ToChronoTime(absl::Now() + kConnectTimeout));
    v1::ListModelsResponse response;
    if (const grpc::Status status = stub_->ListModels(&context, {}, &response); !status.ok()) {
      return dialer_.ExplainFailure(command_.target, status);
    }
    if (response.models().empty()) {
      return absl::UnavailableError(absl::StrCat("the router at ", command_.target,
                                                 " has no model yet; try again once it is ready"));
    }
    // Adapters are listed last.
    const bool is_alone = response.models_size() == 1 || !response.models(1).parent().empty();
    if (model().empty() && is_alone) request_.set_model(response.models(0).name());
    return absl::OkStatus();
  }

  // Prints the answer as it comes. After a failure the history is as it was.
  absl::Status Say(std::string_view message) {
    ABSL_RETURN_IF_ERROR(RequireUtf8(message, "the message"));
    Append("user", message);
    const absl::StatusOr<std::string> answer = StreamAnswer();
    if (answer.ok()) {
      Append("assistant", *answer);
    } else {
      request_.mutable_conversation()->mutable_messages()->RemoveLast();
    }
    return answer.status();
  }

  void Clear() {
    request_.clear_conversation();
    if (!command_.system_prompt.empty()) Append("system", command_.system_prompt);
  }

  const std::string& model() const { return request_.model(); }

 private:
  void Append(std::string_view role, std::string_view content) {
    v1::ChatMessage& message = *request_.mutable_conversation()->add_messages();
    message.set_role(role);
    message.set_content(content);
  }

  absl::StatusOr<std::string> StreamAnswer() {
    grpc::ClientContext context;
    dialer_.Authorize(context);
    const auto reader = stub_->ChatStream(&context, request_);
    std::string answer;
    bool cut_short = false;
    bool thinking = false;
    for (v1::Completion delta; reader->Read(&delta);) {
      for (const v1::Choice& choice : delta.choices()) {
        // A pipe gets only the answer.
        std::cerr << choice.reasoning_content();
        thinking |= !choice.reasoning_content().empty();
        if (!choice.text().empty() && std::exchange(thinking, false)) std::cerr << "\n\n";
        ABSL_RETURN_IF_ERROR(Print(choice.text()));
        answer += choice.text();
        cut_short = choice.finish_reason() == v1::FINISH_REASON_LENGTH;
      }
    }
    const absl::Status status = FromGrpcStatus(reader->Finish());
    ABSL_RETURN_IF_ERROR(Print(status.ok() || !answer.empty() ? "\n" : ""));
    ABSL_RETURN_IF_ERROR(status);
    if (cut_short) std::cerr << "(The answer reached --max-tokens or the end of the context.)\n";
    return answer;
  }

  const ChatCommand& command_;
  const Dialer& dialer_;
  const std::unique_ptr<v1::Inference::Stub> stub_;
  v1::ChatRequest request_;
};

void Converse(Chat& chat) {
  std::cerr << "Talking to " << chat.model() << ". /clear starts afresh; /exit or Ctrl-D leaves.\n";
  std::string line;
  while (std::cerr << "\n> " && std::getline(std::cin, line)) {
    const std::string_view message = absl::StripAsciiWhitespace(line);
    if (message == "/exit") return;
    if (message == "/clear") {
      chat.Clear();
    } else if (!message.empty()) {
      if (const absl::Status status = chat.Say(message); !status.ok()) {
        std::cerr << "baton: " << status.message() << "\n";
      }
    }
  }
  std::cerr << "\n";
}

}  // namespace

absl::Status Run(const ChatCommand& command) {
  ABSL_RETURN_IF_ERROR(RequireUtf8(command.model, "--model"));
  ABSL_RETURN_IF_ERROR(RequireUtf8(command.system_prompt, "--system-prompt"));
  ABSL_ASSIGN_OR_RETURN(const Dialer dialer, Dialer::Create(command.security));
  Chat chat(command, dialer);
  ABSL_RETURN_IF_ERROR(chat.Connect());
  if (command.message) return chat.Say(*command.message);
  if (isatty(STDIN_FILENO) != 0) {
    Converse(chat);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const std::string input, ReadStandardInput());
  const std::string_view message = absl::StripTrailingAsciiWhitespace(input);
  if (message.empty()) return absl::InvalidArgumentError("standard input holds no message");
  return chat.Say(message);
}

}  // namespace baton
