// A KoboldAI request while it runs, and the table through which other requests reach it.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "services/http/kobold_request.h"
#include "services/http/server.h"

namespace baton {

class Router;

// Safe from any thread. A genkey is known only while its request is open, so the table has at most
// one entry per connection.
class KoboldGenerations {
 public:
  // `router` and this table must outlive the responses.
  explicit KoboldGenerations(Router& router) : router_(router) {}

  // If this fails, the router has not heard of the request.
  absl::StatusOr<std::unique_ptr<PendingResponse>> Start(const HttpRequest& request,
                                                         KoboldCall call, bool stream);

  // {"results": [{"text": ...}]} with the output so far; one empty text if the key is unknown.
  std::string ResultsJson(std::string_view genkey);

  // Ends the request, if there is one, as if its output were complete. The key is free at once.
  void Abort(std::string_view genkey);

 private:
  class Progress;
  class Response;

  void Forget(std::string_view genkey, const Progress& progress);

  Router& router_;
  std::mutex mutex_;
  absl::flat_hash_map<std::string, std::shared_ptr<Progress>> open_;
};

}  // namespace baton
