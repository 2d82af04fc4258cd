#include "services/http/kobold_routes.h"

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/json.h"
#include "router/router.h"
#include "router/served_model.h"
#include "services/http/errors.h"
#include "services/http/json_field.h"
#include "services/http/kobold_generation.h"
#include "services/http/kobold_request.h"
#include "services/http/pending_call.h"

namespace baton {
namespace {

using Handler = std::function<HttpReply(const HttpRequest&)>;
using BodyHandler = std::function<absl::StatusOr<HttpReply>(const HttpRequest&, const JsonField&)>;
using Generations = std::shared_ptr<KoboldGenerations>;

constexpr char kStreamPath[] = "/api/extra/generate/stream";

// An empty body counts as an empty object.
absl::StatusOr<HttpReply> CallWithBody(const BodyHandler& handler, const HttpRequest& request) {
  const std::string_view text = request.body.empty() ? "{}" : std::string_view(request.body);
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseJson(text, "the request body"));
  const JsonField body(document);
  ABSL_RETURN_IF_ERROR(body.RequireObject());
  return handler(request, body);
}

// `counter` hears of the requests that fail, if it is not null.
Handler WithBody(BodyHandler handler, Router* counter = nullptr) {
  return [handler = std::move(handler), counter](const HttpRequest& request) -> HttpReply {
    absl::StatusOr<HttpReply> reply = CallWithBody(handler, request);
    if (reply.ok()) return *std::move(reply);
    if (counter != nullptr) counter->CountRejection(reply.status().code(), request.id);
    return ErrorResponse(reply.status());
  };
}

Handler Generate(Router& router, const Generations& generations, bool stream) {
  return WithBody(
      [=](const HttpRequest& request, const JsonField& body) -> absl::StatusOr<HttpReply> {
        ABSL_ASSIGN_OR_RETURN(KoboldCall call, ParseKoboldCall(body, stream));
        return generations->Start(request, std::move(call), stream);
      },
      &router);
}

Handler Check(const Generations& generations) {
  return WithBody([=](const HttpRequest&, const JsonField& body) -> absl::StatusOr<HttpReply> {
    ABSL_ASSIGN_OR_RETURN(const std::string genkey, ReadGenkey(body));
    return HttpResponse{.body = generations->ResultsJson(genkey)};
  });
}

Handler Abort(const Generations& generations) {
  return WithBody([=](const HttpRequest&, const JsonField& body) -> absl::StatusOr<HttpReply> {
    ABSL_ASSIGN_OR_RETURN(const std::string genkey, ReadGenkey(body));
    generations->Abort(genkey);
    return HttpResponse{.body = "{}"};
  });
}

std::string TokenCountJson(const v1::TokenizeResponse& tokens) {
  return absl::StrCat(R"({"value":)", tokens.token_ids_size(), R"(,"ids":[)",
                      absl::StrJoin(tokens.token_ids(), ","), "]}");
}

Handler CountTokens(Router& router) {
  return WithBody(
      [&router](const HttpRequest& request, const JsonField& body) -> absl::StatusOr<HttpReply> {
        v1::TokenizeRequest call;
        ABSL_ASSIGN_OR_RETURN(*call.mutable_text(), body["prompt"].Require<std::string>());
        ABSL_ASSIGN_OR_RETURN(*call.mutable_model(), body["model"].ValueOr<std::string>(""));
        auto pending = std::make_unique<PendingCall<v1::TokenizeResponse>>(request, TokenCountJson);
        router.Tokenize(std::move(call), pending->Sender());
        return HttpReply(std::move(pending));
      });
}

absl::StatusOr<HttpReply> SetSoftPrompt(const HttpRequest& /*request*/, const JsonField& body) {
  ABSL_ASSIGN_OR_RETURN(const std::string name, body["value"].ValueOr<std::string>(""));
  if (!name.empty()) return body["value"].Error("must be empty: there are no soft prompts");
  return HttpResponse{.body = "{}"};
}

Handler Constant(const char* json) {
  return [json](const HttpRequest&) { return HttpResponse{.body = json}; };
}

// {key: value_of(the card of the only model)}
Handler Describe(const Router& router, const char* key, Json (*value_of)(const v1::ModelCard&)) {
  return [&router, key, value_of](const HttpRequest&) {
    const auto model = router.FindModel("");
    if (!model.ok()) return ErrorResponse(model.status());
    return HttpResponse{.body = DumpJson({{key, value_of((*model)->card())}})};
  };
}

Json NameOf(const v1::ModelCard& card) { return "baton/" + card.name(); }
Json ContextOf(const v1::ModelCard& card) { return card.max_model_len(); }
// Only advice, which leaves as much room for the prompt.
Json OutputLengthOf(const v1::ModelCard& card) { return card.max_model_len() / 2; }

}  // namespace

bool IsKoboldGenerationPath(std::string_view path) {
  return path == "/api/v1/generate" || path == "/api/latest/generate" || path == kStreamPath;
}

std::vector<HttpRoute> KoboldRoutes(Router& router) {
  const auto generations = std::make_shared<KoboldGenerations>(router);
  // Front ends choose their features by the two versions.
  const std::vector<HttpRoute> versioned = {
      {"POST", "/generate", Generate(router, generations, /*stream=*/false)},
      {"GET", "/info/version", Constant(R"({"result":"1.2.4"})")},
      {"GET", "/model", Describe(router, "result", NameOf)},
      {"GET", "/config/max_length", Describe(router, "value", OutputLengthOf)},
      {"GET", "/config/max_context_length", Describe(router, "value", ContextOf)},
      {"GET", "/config/soft_prompts_list", Constant(R"({"values":[]})")},
      {"GET", "/config/soft_prompt", Constant(R"({"value":""})")},
      {"PUT", "/config/soft_prompt", WithBody(SetSoftPrompt)},
  };
  std::vector<HttpRoute> routes = {
      {"POST", kStreamPath, Generate(router, generations, /*stream=*/true)},
      {"GET", "/api/extra/generate/check", Check(generations)},
      {"POST", "/api/extra/generate/check", Check(generations)},
      {"POST", "/api/extra/abort", Abort(generations)},
      {"POST", "/api/extra/tokencount", CountTokens(router)},
      {"GET", "/api/extra/version", Constant(R"({"result":"KoboldCpp","version":"1.63"})")},
      {"GET", "/api/extra/true_max_context_length", Describe(router, "value", ContextOf)},
      {"GET", "/api/extra/preloadstory", Constant("{}")},
  };
  for (const char* prefix : {"/api/v1", "/api/latest"}) {
    for (const auto& [method, path, handler] : versioned) {
      routes.push_back({method, prefix + path, handler});
    }
  }
  return routes;
}

}  // namespace baton
