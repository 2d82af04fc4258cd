// The cluster's status as JSON, for `baton status --json` and over HTTP. Safe from any thread.
#pragma once

#include <string>

#include "baton/v1/admin.pb.h"
#include "services/http/server.h"

namespace baton {

class Router;

const char* StateName(const v1::WorkerStatus& worker);
std::string StatusJson(const v1::ClusterStatus& cluster);

// GET /admin/status. `router` must outlive the server that is given this route.
HttpRoute StatusRoute(Router& router);

}  // namespace baton
