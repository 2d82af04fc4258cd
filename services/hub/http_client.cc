#include "services/hub/http_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/strip.h"

namespace baton::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kConnectSeconds = 15;
constexpr long kReceiveBufferBytes = 512 << 10;
// Of a body that is kept in memory. The listing of a large repository has a few megabytes.
constexpr size_t kMaxBodyBytes = size_t{64} << 20;

// What libcurl's callbacks share during one request.
struct Transfer {
  const Request& request;
  Response response;
  absl::Status status;
};

size_t OnHeader(char* data, size_t /*one*/, size_t size, void* opaque) {
  Response& response = static_cast<Transfer*>(opaque)->response;
  const std::string_view line(data, size);
  if (line.starts_with("HTTP/")) {
    // A proxy's own reply may come first.
    response = {};
    if (!absl::SimpleAtoi(line.substr(line.find(' ') + 1, 3), &response.status)) return 0;
  } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    response.headers[absl::AsciiStrToLower(line.substr(0, colon))] =
        absl::StripAsciiWhitespace(line.substr(colon + 1));
  }
  return size;
}

size_t OnBody(char* data, size_t /*one*/, size_t size, void* opaque) {
  auto& [request, response, status] = *static_cast<Transfer*>(opaque);
  if (response.ok() && request.on_body) {
    status = request.on_body(response, {data, size});
  } else if (response.body.size() + size > kMaxBodyBytes) {
    status = absl::FailedPreconditionError("the hub's reply is too large");
  } else {
    response.body.append(data, size);
  }
  return status.ok() ? size : CURL_WRITEFUNC_ERROR;
}

// The scheme, host and port of `url`, with the slash that ends them.
std::string Origin(std::string_view url) {
  return absl::StrCat(url.substr(0, url.find_first_of("/?#", url.find("://") + 3)), "/");
}

absl::Status TransportError(CURLcode code, std::string_view url, std::string_view detail) {
  const std::string message = absl::StrCat("cannot reach ", Origin(url), ": ",
                                           detail.empty() ? curl_easy_strerror(code) : detail);
  switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return absl::FailedPreconditionError(
          absl::StrCat(message, "; set SSL_CERT_FILE to the certificates that you trust"));
    case CURLE_URL_MALFORMAT:
    case CURLE_UNSUPPORTED_PROTOCOL:
      return absl::FailedPreconditionError(message);
    default:
      return absl::UnavailableError(message);
  }
}

CURL* NewHandle() {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  CHECK_EQ(initialized, CURLE_OK);
  CURL* curl = curl_easy_init();
  CHECK(curl != nullptr);
  return curl;
}

}  // namespace

std::string_view Response::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string_view() : found->second;
}

HttpClient::HttpClient(const HubOptions& options)
    : options_(options), curl_(NewHandle(), curl_easy_cleanup) {}

absl::StatusOr<Response> HttpClient::Send(const Request& request) {
  const std::string& endpoint = options_.endpoint;
  if (!endpoint.starts_with("https://") && !endpoint.starts_with("http://")) {
    return absl::InvalidArgumentError(
        absl::StrCat("HF_ENDPOINT must start with https:// or http://, and is ", endpoint));
  }
  if (!std::ranges::all_of(options_.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError("HF_TOKEN, or the token file, holds more than a token");
  }
  // Redirects are followed here and not by libcurl, so that each hop gets its own headers.
  std::string url = absl::StrCat(absl::StripSuffix(endpoint, "/"), request.path);
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    ABSL_ASSIGN_OR_RETURN(Response response, SendOnce(request, url));
    char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr || (request.follow && !request.follow(response))) return response;
    if (url.starts_with("https://") && !absl::StartsWith(next, "https://")) {
      return absl::FailedPreconditionError("the hub redirects to an address without HTTPS");
    }
    url = next;
  }
  return absl::FailedPreconditionError("the hub redirects too many times");
}

absl::StatusOr<Response> HttpClient::SendOnce(const Request& request, const std::string& url) {
  // A compressed reply would have another length and ETag than the file.
  curl_slist* headers = curl_slist_append(nullptr, "Accept-Encoding: identity");
  const absl::Cleanup free_headers = [&] { curl_slist_free_all(headers); };
  const bool is_endpoint = url.starts_with(Origin(options_.endpoint));
  if (!options_.token.empty() && is_endpoint) {
    headers = curl_slist_append(headers, ("Authorization: Bearer " + options_.token).c_str());
  }
  if (request.offset > 0) {
    headers =
        curl_slist_append(headers, absl::StrCat("Range: bytes=", request.offset, "-").c_str());
  }

  Transfer transfer{request};
  std::array<char, CURL_ERROR_SIZE> detail{};
  CURL* curl = curl_.get();
  // libcurl may report into this buffer even as it closes the handle.
  const absl::Cleanup forget_frame = [&] { curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr); };
  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.head ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "baton");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, options_.stall_timeout.count());
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, OnHeader);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (!options_.ca_bundle.empty())
    curl_easy_setopt(curl, CURLOPT_CAINFO, options_.ca_bundle.c_str());

  const CURLcode code = curl_easy_perform(curl);
  ABSL_RETURN_IF_ERROR(transfer.status);
  if (code != CURLE_OK) return TransportError(code, url, detail.data());
  transfer.response.origin = Origin(url);
  transfer.response.is_from_endpoint = is_endpoint;
  return std::move(transfer.response);
}

std::string EscapeSegment(std::string_view segment) {
  std::string escaped;
  for (const char character : segment) {
    if (absl::ascii_isalnum(character) || absl::StrContains("-._~", character)) {
      escaped += character;
    } else {
      absl::StrAppendFormat(&escaped, "%%%02X", static_cast<uint8_t>(character));
    }
  }
  return escaped;
}

}  // namespace baton::hub
