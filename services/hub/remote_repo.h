// One model repository on the hub: what it holds, and its bytes. Failures that may pass are
// retried, and the rest are put in words that say what to do. It belongs to one thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "services/hub/http_client.h"
#include "services/hub/hub.h"

namespace baton::hub {

struct Listing {
  // 40 hexadecimal digits.
  std::string commit;
  // As the server spells them, so not yet safe as paths.
  std::set<std::string> files;
};

struct RemoteFile {
  std::string commit;
  std::string name;
  // In hexadecimal: the SHA-256 of a large file, or git's SHA-1 of a small one.
  std::string checksum;
  int64_t size = 0;
};

class RemoteRepo {
 public:
  // Takes the bytes of a file from `offset` on.
  using Sink = absl::FunctionRef<absl::Status(int64_t offset, std::string_view bytes)>;

  // `options` must outlive the object.
  RemoteRepo(std::string name, const HubOptions& options);

  absl::StatusOr<Listing> List(std::string_view revision);
  absl::StatusOr<RemoteFile> Describe(const std::string& commit, const std::string& name);
  // Gives `sink` the rest of the file, in order. A server that cannot resume starts again at 0.
  absl::Status Read(const RemoteFile& file, int64_t offset, Sink sink);

 private:
  // Every file of the commit, a page at a time.
  absl::StatusOr<std::set<std::string>> ListTree(const std::string& commit);
  // Repeats `attempt` while it is UNAVAILABLE. The count starts afresh whenever `progress` grows.
  absl::Status Retry(absl::FunctionRef<absl::Status()> attempt, const int64_t& progress);
  // Sends once, and turns a refusal into a status. `what` is the thing that a 404 would mean.
  absl::StatusOr<Response> Send(const Request& request, std::string_view what);
  absl::StatusOr<Response> SendWithRetries(const Request& request, std::string_view what);
  absl::Status Refusal(const Response& response, std::string_view what) const;
  std::string FilePath(std::string_view commit, std::string_view name) const;

  std::string name_;
  const HubOptions& options_;
  HttpClient http_;
  // What the latest refusal asked for, until Retry takes it.
  std::chrono::seconds asked_pause_{0};
};

}  // namespace baton::hub
