// Errors in OpenAI's shape, which every route uses. Safe from any thread.
#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "services/http/server.h"

namespace baton {

// {"error": {"message", "type", "param", "code"}}. 429 and 503 also say when to retry.
HttpResponse ErrorResponse(int http_status, std::string_view message);

// The same for an error of the router, where NOT_FOUND always means a model.
HttpResponse ErrorResponse(const absl::Status& error);

}  // namespace baton
