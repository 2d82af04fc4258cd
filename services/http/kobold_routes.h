// The KoboldAI API, with KoboldCpp's additions. docs/kobold.md is its manual.
#pragma once

#include <string_view>
#include <vector>

#include "services/http/server.h"

namespace baton {

class Router;

// Everything under /api. `router` must outlive the server that is given these routes.
std::vector<HttpRoute> KoboldRoutes(Router& router);

bool IsKoboldGenerationPath(std::string_view path);

}  // namespace baton
