#include "services/http/openai_routes.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "router/router.h"
#include "services/http/errors.h"
#include "services/http/openai_reply.h"
#include "services/http/openai_request.h"
#include "services/http/pending_call.h"

namespace baton {
namespace {

constexpr char kChatPath[] = "/v1/chat/completions";
constexpr char kCompletionsPath[] = "/v1/completions";
constexpr std::string_view kModelPath = "/v1/models/";

int64_t UnixNow() { return absl::ToUnixSeconds(absl::Now()); }

// Asks the router for one output at a time. While the client is slow, further tokens therefore wait
// in the router's bounded buffer. Destroying the Generation cancels it.
class PendingGeneration final : public PendingResponse {
 public:
  PendingGeneration(const HttpRequest& request, Generation generation, const ReplyFormat& format)
      : slot_(std::make_shared<ResultSlot<v1::Completion>>(request)),
        generation_(std::move(generation)),
        writer_(format, UnixNow()),
        stream_(format.stream) {
    generation_.Next(slot_->Sender());
  }

  bool Poll(HttpResponse& response) override {
    const std::optional<absl::StatusOr<v1::Completion>> output = slot_->Take();
    if (!output) return false;
    if (!output->ok()) {
      Fail(output->status(), response);
      return true;
    }
    if (stream_ && !std::exchange(streaming_, true)) MakeEventStream(response);
    const v1::Completion& completion = **output;
    writer_.Append(completion, generation_.prompts(), response.body);
    if (completion.has_usage()) return true;
    generation_.Next(slot_->Sender());
    return false;
  }

 private:
  void Fail(const absl::Status& error, HttpResponse& response) const {
    if (streaming_) {
      AppendErrorEvent(ErrorResponse(error).body, response.body);
    } else {
      response = ErrorResponse(error);
    }
  }

  const std::shared_ptr<ResultSlot<v1::Completion>> slot_;
  Generation generation_;
  ReplyWriter writer_;
  const bool stream_;
  // Whether status 200 has gone out.
  bool streaming_ = false;
};

template <typename Request>
HttpRoute GenerationRoute(std::string path, Router& router,
                          absl::StatusOr<OpenAiCall<Request>> (*parse)(std::string_view),
                          Generation (Router::*start)(Request, Delivery, std::string)) {
  return {
      "POST", std::move(path), [&router, parse, start](const HttpRequest& request) -> HttpReply {
        absl::StatusOr<OpenAiCall<Request>> call = parse(request.body);
        if (!call.ok()) {
          router.CountRejection(call.status().code(), request.id);
          return ErrorResponse(call.status());
        }
        const Delivery delivery = call->format.stream ? Delivery::kStream : Delivery::kWhole;
        return std::make_unique<PendingGeneration>(
            request, (router.*start)(std::move(call->request), delivery, request.id), call->format);
      }};
}

HttpResponse DescribeModel(const Router& router, std::string_view name, int64_t created) {
  const v1::ListModelsResponse list = router.ListModels();
  for (const v1::Model& model : list.models()) {
    if (model.name() == name) return {.body = ModelJson(model, created)};
  }
  return ErrorResponse(absl::NotFoundError(absl::StrCat("model \"", name, "\" is not served")));
}

}  // namespace

bool IsGenerationPath(std::string_view path) {
  return path == kChatPath || path == kCompletionsPath;
}

std::vector<HttpRoute> OpenAiRoutes(Router& router) {
  // OpenAI's models have a creation time. The nearest thing here is the router's start.
  const int64_t created = UnixNow();
  return {
      GenerationRoute(kChatPath, router, ParseChatRequest, &Router::Chat),
      GenerationRoute(kCompletionsPath, router, ParseCompletionRequest, &Router::Generate),
      CallRoute("/tokenize", router, ParseTokenizeRequest, &Router::Tokenize, ReplyJson),
      CallRoute("/detokenize", router, ParseDetokenizeRequest, &Router::Detokenize, ReplyJson),
      {"GET", "/v1/models",
       [&router, created](const HttpRequest& /*request*/) {
         return HttpResponse{.body = ModelListJson(router.ListModels(), created)};
       }},
      {"GET", absl::StrCat(kModelPath, "*"),
       [&router, created](const HttpRequest& request) {
         return DescribeModel(router, request.path.substr(kModelPath.size()), created);
       }},
  };
}

}  // namespace baton
