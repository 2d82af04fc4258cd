#include "services/hub/remote_repo.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "services/hub/cache.h"

namespace baton::hub {
namespace {

// The hub may cut a longer list of `siblings` short.
constexpr size_t kMaxSiblings = 1000;
// Of 1,000 entries each.
constexpr int kMaxPages = 1000;
// The hub gives a larger file only through its Xet protocol, but a mirror may not mind.
constexpr int64_t kMaxHttpFileBytes = 50'000'000'000;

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

// From `RateLimit: "api";r=0;t=55`, which has the requests and the seconds that are left of a
// window, or else from Retry-After. 0 if neither gives a number.
std::chrono::seconds AskedPause(const Response& response) {
  int remaining = -1;
  int seconds = -1;
  for (std::string_view field : absl::StrSplit(response.Header("ratelimit"), ';')) {
    field = absl::StripAsciiWhitespace(field);
    if (int value = 0; field.size() > 2 && absl::SimpleAtoi(field.substr(2), &value)) {
      if (field.starts_with("r=")) remaining = value;
      if (field.starts_with("t=")) seconds = value;
    }
  }
  // The window's end is rounded to a second.
  if (remaining == 0 && seconds >= 0) return std::chrono::seconds(int64_t{seconds} + 1);
  const bool has_number = absl::SimpleAtoi(response.Header("retry-after"), &seconds);
  return std::chrono::seconds(has_number ? std::max(seconds, 0) : 0);
}

// The query of `Link: <URL>; rel="next"`, or nothing on the last page. A mirror passes on the hub's
// own URL, so the rest of that is of no use.
std::string NextQuery(const Response& response) {
  for (const std::string_view link : absl::StrSplit(response.Header("link"), '<')) {
    const std::string_view url = link.substr(0, link.find('>'));
    const std::string_view parameters = link.substr(url.size());
    if (absl::StrContains(parameters, "next") && absl::StrContains(url, '?')) {
      return std::string(url.substr(url.find('?')));
    }
  }
  return "";
}

// Empty unless `object` has such a string.
std::string TextOf(const Json& object, std::string_view key) {
  const Json* member = FindMember(object, key);
  return member != nullptr && member->is_string() ? member->get<std::string>() : "";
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
  Listing listing{TextOf(json, "sha")};
  if (!IsHex(listing.commit, kSha1Digits)) {
    return absl::FailedPreconditionError(absl::StrCat(what, " lacks a commit"));
  }
  const Json* siblings = FindMember(json, "siblings");
  if (siblings == nullptr || siblings->empty() || siblings->size() >= kMaxSiblings) {
    ABSL_ASSIGN_OR_RETURN(listing.files, ListTree(listing.commit));
  } else {
    for (const Json& sibling : *siblings) listing.files.insert(TextOf(sibling, "rfilename"));
  }
  return listing;
}

absl::StatusOr<std::set<std::string>> RemoteRepo::ListTree(const std::string& commit) {
  const std::string path = absl::StrCat("/api/models/", name_, "/tree/", commit);
  const std::string what = absl::StrCat("the list of the files of ", name_);
  std::set<std::string> files;
  std::string query = "?recursive=true";
  for (int page = 0; page < kMaxPages; ++page) {
    ABSL_ASSIGN_OR_RETURN(const Response response,
                          SendWithRetries({path + query}, "list of files"));
    ABSL_ASSIGN_OR_RETURN(const Json entries, ParseJson(response.body, what));
    if (!entries.is_array()) return absl::FailedPreconditionError(what + " is no JSON array");
    for (const Json& entry : entries) {
      if (TextOf(entry, "type") == "file") files.insert(TextOf(entry, "path"));
    }
    query = NextQuery(response);
    if (query.empty()) return files;
  }
  return absl::FailedPreconditionError(absl::StrCat(what, " has over ", kMaxPages, " pages"));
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
  absl::Status status = Retry(attempt, furthest);
  if (status.ok() || file.size <= kMaxHttpFileBytes) return status;
  return {status.code(),
          absl::StrCat(status.message(), ". The hub gives files over 50 GB only to `hf download ",
                       name_, "`, whose cache Baton reads")};
}

absl::Status RemoteRepo::Retry(absl::FunctionRef<absl::Status()> attempt, const int64_t& progress) {
  int num_failures = 0;
  std::chrono::milliseconds delay = options_.first_retry_delay;
  while (true) {
    const int64_t progress_before = progress;
    absl::Status status = attempt();
    if (progress > progress_before) {
      num_failures = 0;
      delay = options_.first_retry_delay;
    }
    const std::chrono::seconds asked = std::exchange(asked_pause_, {});
    if (!absl::IsUnavailable(status) || ++num_failures >= options_.max_attempts ||
        asked > options_.longest_pause) {
      return status;
    }
    LOG_IF(WARNING, asked > delay) << "Waiting " << asked.count() << " s: " << status.message();
    std::this_thread::sleep_for(std::max<std::chrono::milliseconds>(delay, asked));
    delay *= 2;
  }
}

absl::StatusOr<Response> RemoteRepo::Send(const Request& request, std::string_view what) {
  ABSL_ASSIGN_OR_RETURN(Response response, http_.Send(request));
  if (response.status < 400) return response;
  asked_pause_ = AskedPause(response);
  return Refusal(response, what);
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
  const bool may_pass = response.status == 408 || response.status == 429 || response.status >= 500;
  const auto kind =
      may_pass ? absl::StatusCode::kUnavailable : absl::StatusCode::kFailedPrecondition;
  // Such a host never sees the token or the model's name, so neither is at fault.
  if (!response.is_from_endpoint && code.empty()) {
    return {kind, absl::StrCat(endpoint, " keeps ", what, " of ", name_, " at ", response.origin,
                               ", which does not give it", reason,
                               may_pass ? "" : "; a proxy or firewall may block that host")};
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
  const bool is_rationed = response.status == 429 && options_.token.empty();
  return {kind, absl::StrCat(endpoint, " does not give ", what, " of ", name_, reason,
                             is_rationed ? "; with HF_TOKEN set, it allows more requests" : "")};
}

std::string RemoteRepo::FilePath(std::string_view commit, std::string_view name) const {
  std::string path = absl::StrCat("/", name_, "/resolve/", commit);
  for (const std::string_view segment : absl::StrSplit(name, '/')) {
    absl::StrAppend(&path, "/", EscapeSegment(segment));
  }
  return path;
}

}  // namespace baton::hub
