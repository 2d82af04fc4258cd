#include "services/http/adapter_routes.h"

#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"
#include "router/router.h"
#include "services/http/json_field.h"
#include "services/http/pending_call.h"
#include "services/security/gate.h"

namespace baton {
namespace {

absl::StatusOr<v1::LoadAdapterRequest> ParseLoad(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseJson(text, "the request body"));
  const JsonField body(document);
  v1::LoadAdapterRequest request;
  ABSL_ASSIGN_OR_RETURN(*request.mutable_name(), body["lora_name"].Require<std::string>());
  ABSL_ASSIGN_OR_RETURN(*request.mutable_path(), body["lora_path"].Require<std::string>());
  ABSL_ASSIGN_OR_RETURN(*request.mutable_model(), body["model"].ValueOr<std::string>(""));
  ABSL_ASSIGN_OR_RETURN(const bool in_place, body["load_inplace"].ValueOr(false));
  if (in_place) return body["load_inplace"].Error("is not supported; unload the adapter first");
  return request;
}

absl::StatusOr<v1::UnloadAdapterRequest> ParseUnload(std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const Json document, ParseJson(text, "the request body"));
  v1::UnloadAdapterRequest request;
  ABSL_ASSIGN_OR_RETURN(*request.mutable_name(),
                        JsonField(document)["lora_name"].Require<std::string>());
  return request;
}

std::string ResponseJson(const v1::AdapterResponse& response) {
  return absl::StrCat(R"({"num_workers":)", response.num_workers(), "}");
}

}  // namespace

std::vector<HttpRoute> AdapterRoutes(Router& router) {
  return {CallRoute(kLoadAdapterPath, router, ParseLoad, &Router::LoadAdapter, ResponseJson),
          CallRoute(kUnloadAdapterPath, router, ParseUnload, &Router::UnloadAdapter, ResponseJson)};
}

}  // namespace baton
