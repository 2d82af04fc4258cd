#include "services/security/cors.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/json.h"

namespace baton {
namespace {

using Names = std::vector<std::string>;

constexpr char kAny[] = "*";
constexpr char kPreflightSeconds[] = "600";
// Allowed whatever --allowed-headers says, as in vLLM.
constexpr std::array<std::string_view, 4> kPlainHeaders = {"accept", "accept-language",
                                                           "content-language", "content-type"};

bool HasOnly(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [punctuation](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(punctuation, c);
  });
}

// The name of a method or a header.
bool IsToken(std::string_view text) { return HasOnly(text, "!#$%&'*+-.^_`|~"); }

// "null" is the origin of a file, and of a sandboxed frame.
bool IsOrigin(std::string_view text) {
  const std::pair<std::string_view, std::string_view> parts =
      absl::StrSplit(text, absl::MaxSplits("://", 1));
  return text == "null" || (HasOnly(parts.first, "+-.") && HasOnly(parts.second, "-._:[]"));
}

Names SplitAtCommas(std::string_view text) {
  Names names = absl::StrSplit(text, ',', absl::SkipWhitespace());
  for (std::string& name : names) absl::StripAsciiWhitespace(&name);
  return names;
}

// A JSON array, as vLLM takes it, or items between commas.
absl::StatusOr<Names> ParseList(std::string_view flag, std::string_view text,
                                bool (*is_valid)(std::string_view), std::string_view expected) {
  Names names;
  if (absl::StripLeadingAsciiWhitespace(text).starts_with('[')) {
    ABSL_ASSIGN_OR_RETURN(const Json items, ParseJson(text, flag));
    for (const Json& item : items) {
      ABSL_ASSIGN_OR_RETURN(names.emplace_back(),
                            JsonAs<std::string>(item, absl::StrCat("each item of ", flag)));
    }
  } else {
    names = SplitAtCommas(text);
  }
  for (std::string& name : names) {
    if (name != kAny && !is_valid(name)) {
      return absl::InvalidArgumentError(
          absl::StrCat(flag, ": expected * or ", expected, ", got '", name, "'"));
    }
    absl::AsciiStrToLower(&name);
  }
  return names;
}

// As a browser writes it.
void DropDefaultPort(std::string& origin) {
  if (origin.starts_with("http://")) origin = std::string(absl::StripSuffix(origin, ":80"));
  if (origin.starts_with("https://")) origin = std::string(absl::StripSuffix(origin, ":443"));
}

bool AllowsAny(const Names& names) { return std::ranges::count(names, kAny) > 0; }

bool Allows(const Names& names, std::string_view name) {
  return AllowsAny(names) || std::ranges::count(names, absl::AsciiStrToLower(name)) > 0;
}

// Behind a proxy that rewrites Host, only the browser knows. It says so over HTTPS and on loopback.
bool IsOwnPage(const WebCaller& caller) {
  if (!caller.fetch_site.empty()) return caller.fetch_site == "same-origin";
  return absl::EndsWithIgnoreCase(caller.origin, absl::StrCat("://", caller.host));
}

absl::Status NotAllowed(std::string_view what, std::string_view flag) {
  return absl::PermissionDeniedError(absl::StrCat(what, " is not in the server's ", flag));
}

}  // namespace

absl::StatusOr<Cors> Cors::Create(const CorsOptions& options) {
  Cors cors;
  ABSL_ASSIGN_OR_RETURN(cors.origins_, ParseList(kAllowedOriginsFlag, options.origins, IsOrigin,
                                                 "SCHEME://HOST[:PORT] with no slash after it"));
  ABSL_ASSIGN_OR_RETURN(cors.methods_,
                        ParseList(kAllowedMethodsFlag, options.methods, IsToken, "a method"));
  ABSL_ASSIGN_OR_RETURN(cors.headers_, ParseList(kAllowedHeadersFlag, options.headers, IsToken,
                                                 "the name of a header"));
  std::ranges::for_each(cors.origins_, DropDefaultPort);
  cors.headers_.insert(cors.headers_.end(), kPlainHeaders.begin(), kPlainHeaders.end());
  cors.allow_credentials_ = options.allow_credentials;
  // Any site can take the origin "null".
  if (options.allow_credentials && (cors.origins_.empty() || Allows(cors.origins_, "null"))) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--allow-credentials needs ", kAllowedOriginsFlag,
        " to name its sites; with * or null, every site could use its visitors' credentials"));
  }
  return cors;
}

absl::Status Cors::CheckOrigin(const WebCaller& caller) const {
  if (caller.origin.empty() || Allows(origins_, caller.origin) || IsOwnPage(caller)) {
    return absl::OkStatus();
  }
  // It is not quoted, since refusals are logged.
  return NotAllowed("the calling page's origin", kAllowedOriginsFlag);
}

HeaderFields Cors::ResponseFields(std::string_view origin) const {
  HeaderFields fields;
  if (AllowsAny(origins_)) {
    fields.emplace_back("Access-Control-Allow-Origin", kAny);
  } else {
    if (!origins_.empty()) fields.emplace_back("Vary", "Origin");
    if (!Allows(origins_, origin)) return fields;
    fields.emplace_back("Access-Control-Allow-Origin", origin);
  }
  if (allow_credentials_) fields.emplace_back("Access-Control-Allow-Credentials", "true");
  fields.emplace_back("Access-Control-Expose-Headers", "Retry-After, X-Request-Id");
  return fields;
}

absl::StatusOr<HeaderFields> Cors::PreflightFields(const WebCaller& caller, std::string_view method,
                                                   std::string_view headers) const {
  ABSL_RETURN_IF_ERROR(CheckOrigin(caller));
  if (!IsToken(method) || !Allows(methods_, method)) {
    return NotAllowed(absl::StrCat("the method ", method), kAllowedMethodsFlag);
  }
  const Names names = SplitAtCommas(headers);
  for (const std::string& name : names) {
    if (IsToken(name) && Allows(headers_, name)) continue;
    return NotAllowed(absl::StrCat("the header ", name), kAllowedHeadersFlag);
  }
  // By name, since to a browser "*" does not cover Authorization.
  HeaderFields fields = {{"Access-Control-Allow-Methods", std::string(method)},
                         {"Access-Control-Max-Age", kPreflightSeconds}};
  if (!names.empty()) {
    fields.emplace_back("Access-Control-Allow-Headers", absl::StrJoin(names, ", "));
  }
  return fields;
}

}  // namespace baton
