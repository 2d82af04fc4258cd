// The OpenAI API over HTTP, as a translation onto the router's messages. docs/api.md is its manual.
#pragma once

#include <string_view>
#include <vector>

#include "services/http/server.h"

namespace baton {

class Router;

// /v1/chat/completions, /v1/completions, /v1/models, /v1/models/{id}, /tokenize and /detokenize.
// `router` must outlive the server that is given these routes.
std::vector<HttpRoute> OpenAiRoutes(Router& router);

bool IsGenerationPath(std::string_view path);

}  // namespace baton
