// vLLM's routes that load and unload adapters. They need an admin key.
#pragma once

#include <vector>

#include "services/http/server.h"

namespace baton {

class Router;

// `router` must outlive the routes.
std::vector<HttpRoute> AdapterRoutes(Router& router);

}  // namespace baton
