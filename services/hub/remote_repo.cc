#include "services/hub/remote_repo.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "services/hub/cache.h"

namespace baton::hub {
namespace {

// The server's own words, cut short and safe for a terminal.
std::string Reason(const Response& response) {
  constexpr size_t kMaxBytes = 200;
  std::string_view words = response.Header("x-error-message");
  if (words.empty() && !response.body.starts_with('<')) words = response.body;
  words = absl::StripAsciiWhitespace(words.substr(0, kMaxBytes));
  return absl::StrCat("HTTP ", response.status, words.empty() ? "" : ": ", absl::CHexEscape(words));
}

std::string Unquote(std::string_view etag) {
  etag = absl::StripPrefix(absl::StripPrefix(etag, "W/"), "\"");
  return std::string(absl::StripSuffix(etag, "\""));
}

}  // namespace

RemoteRepo::RemoteRepo(std::string name, const HubOptions& options)
    : name_(std::move(name)), options_(options), http_(options) {}

absl::StatusOr<Listing> RemoteRepo::List(std::string_view revision) {
  const Request request{absl::StrCat("/api/models/", name_, "/revision/", EscapeSegment(revision))};
  ABSL_ASSIGN_OR_RETURN(const Response response,
                        SendWithRetries(request, absl::StrCat("revision ", revision)));
  const std::string what = absl::StrCat("the reply of ", options_.endpoint, " about ", name_);
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(response.body, what));
  const Json* commit = FindMember(json, "sha");
  const Json* siblings = FindMember(json, "siblings");
  if (commit == nullptr || !commit->is_string() || siblings == nullptr ||
      !IsHex(commit->get<std::string>(), kSha1Digits)) {
    return absl::FailedPreconditionError(absl::StrCat(what, " lacks a commit or a list of files"));
  }
  Listing listing{commit->get<std::string>()};
  for (const Json& sibling : *siblings) {
    const Json* name = FindMember(sibling, "rfilename");
    if (name != nullptr && name->is_string()) listing.files.insert(name->get<std::string>());
  }
  return listing;
}

absl::StatusOr<RemoteFile> RemoteRepo::Describe(const std::string& commit,
                                                const std::string& name) {
  // A large file lies on another host, whose own ETag is no checksum. The hub describes it in the
  // redirect.
  std::string linked_etag;
  const auto follow = [&](const Response& redirect) {
    if (redirect.headers.contains("x-linked-etag")) linked_etag = redirect.Header("x-linked-etag");
    return !redirect.headers.contains("x-linked-size");
  };
  ABSL_ASSIGN_OR_RETURN(const Response response,
                        SendWithRetries({FilePath(commit, name), /*head=*/true, 0, follow}, name));
  const bool has_linked_size = !follow(response);
  RemoteFile file{commit, name,
                  Unquote(linked_etag.empty() ? response.Header("etag") : linked_etag)};
  const std::string_view size =
      response.Header(has_linked_size ? "x-linked-size" : "content-length");
  if ((!IsHex(file.checksum, kSha1Digits) && !IsHex(file.checksum, kSha256Digits)) ||
      !absl::SimpleAtoi(size, &file.size) || file.size < 0) {
    return absl::FailedPreconditionError(
        absl::StrCat(options_.endpoint, " gives no checksum or size for ", name, " of ", name_));
  }
  return file;
}

absl::Status RemoteRepo::Read(const RemoteFile& file, int64_t offset, Sink sink) {
  int64_t furthest = offset;
  const auto attempt = [&]() -> absl::Status {
    if (offset == file.size) return absl::OkStatus();
    bool started = false;
    Request request{.path = FilePath(file.commit, file.name), .offset = offset};
    request.on_body = [&](const Response& response, std::string_view piece) -> absl::Status {
      // Bytes from a wrong offset in a 206 show in the checksum.
      if (!std::exchange(started, true) && response.status == 200) offset = 0;
      if (std::ssize(piece) > file.size - offset) {
        return absl::DataLossError(absl::StrCat(file.name, " is longer than the hub says it is"));
      }
      ABSL_RETURN_IF_ERROR(sink(offset, piece));
      offset += std::ssize(piece);
      furthest = std::max(furthest, offset);
      return absl::OkStatus();
    };
    ABSL_RETURN_IF_ERROR(Send(request, file.name).status());
    if (offset == file.size) return absl::OkStatus();
    return absl::UnavailableError(absl::StrCat("the download of ", file.name, " ended early"));
  };
  return Retry(attempt, furthest);
}

absl::Status RemoteRepo::Retry(absl::FunctionRef<absl::Status()> attempt,
                               const int64_t& progress) const {
  int num_failures = 0;
  std::chrono::milliseconds delay = options_.first_retry_delay;
  while (true) {
    const int64_t progress_before = progress;
    absl::Status status = attempt();
    if (progress > progress_before) {
      num_failures = 0;
      delay = options_.first_retry_delay;
    }
    if (!absl::IsUnavailable(status) || ++num_failures >= options_.max_attempts) return status;
    std::this_thread::sleep_for(delay);
    delay *= 2;
  }
}

absl::StatusOr<Response> RemoteRepo::Send(const Request& request, std::string_view what) {
  ABSL_ASSIGN_OR_RETURN(Response response, http_.Send(request));
  if (response.status >= 400) return Refusal(response, what);
  return response;
}

absl::StatusOr<Response> RemoteRepo::SendWithRetries(const Request& request,
                                                     std::string_view what) {
  absl::StatusOr<Response> response;
  ABSL_RETURN_IF_ERROR(Retry([&] { return (response = Send(request, what)).status(); }, 0));
  return response;
}

absl::Status RemoteRepo::Refusal(const Response& response, std::string_view what) const {
  const std::string_view code = response.Header("x-error-code");
  const std::string_view endpoint = absl::StripSuffix(options_.endpoint, "/");
  const std::string reason = absl::StrCat(" (", Reason(response), ")");
  if (code == "GatedRepo") {
    return absl::PermissionDeniedError(
        absl::StrCat(name_, " is gated: ask for access at ", endpoint, "/", name_,
                     ", then set HF_TOKEN to a token of that account"));
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    return absl::NotFoundError(absl::StrCat(name_, " has no ", what));
  }
  // To a stranger, the hub does not tell a private model from one that does not exist.
  if (code == "RepoNotFound" || response.status == 404 ||
      (response.status == 401 && options_.token.empty())) {
    return absl::NotFoundError(
        absl::StrCat(name_, " is neither a folder nor a model on ", endpoint,
                     "; check the name, or set HF_TOKEN if the model is private"));
  }
  if (response.status == 401 || response.status == 403) {
    return absl::PermissionDeniedError(absl::StrCat(endpoint, " refuses access to ", name_, reason,
                                                    "; check HF_TOKEN and what it may read"));
  }
  const bool may_pass = response.status == 408 || response.status == 429 || response.status >= 500;
  return {may_pass ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(endpoint, " does not give ", what, " of ", name_, reason)};
}

std::string RemoteRepo::FilePath(std::string_view commit, std::string_view name) const {
  std::string path = absl::StrCat("/", name_, "/resolve/", commit);
  for (const std::string_view segment : absl::StrSplit(name, '/')) {
    absl::StrAppend(&path, "/", EscapeSegment(segment));
  }
  return path;
}

}  // namespace baton::hub
