#include "services/log/request_log.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "absl/random/random.h"
#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "proto/json.h"
#include "router/observer.h"
#include "services/log/log_output.h"

namespace baton {
namespace {

constexpr size_t kMaxRequestIdBytes = 128;

std::atomic<bool> logs_requests = true;

std::string_view OutcomeName(Outcome outcome) {
  switch (outcome) {
    case Outcome::kStop:
      return "stop";
    case Outcome::kLength:
      return "length";
    case Outcome::kAbort:
      return "abort";
    case Outcome::kError:
      return "error";
    case Outcome::kRejected:
      break;
  }
  return "rejected";
}

double Milliseconds(double seconds) { return std::round(seconds * 1e5) / 100; }

}  // namespace

std::string ChooseRequestId(std::string_view offered) {
  const auto is_fit = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_.:/+=", c);
  };
  if (!offered.empty() && offered.size() <= kMaxRequestIdBytes &&
      std::ranges::all_of(offered, is_fit)) {
    return std::string(offered);
  }
  thread_local absl::BitGen random;
  return absl::StrCat("req-", absl::Hex(absl::Uniform<uint64_t>(random), absl::kZeroPad16),
                      absl::Hex(absl::Uniform<uint32_t>(random), absl::kZeroPad8));
}

void SetRequestLogging(bool enabled) { logs_requests = enabled; }

void LogRequest(std::string_view model, const RequestStats& stats) {
  if (!logs_requests) return;
  Json fields;
  fields["request_id"] = stats.request_id;
  if (!stats.completion_id.empty()) fields["completion_id"] = stats.completion_id;
  fields["model"] = model;
  fields["outcome"] = OutcomeName(stats.outcome);
  // Only the code, since a message may quote the request.
  fields["code"] = absl::StatusCodeToString(stats.code);
  fields["prompt_tokens"] = stats.prompt_tokens;
  fields["completion_tokens"] = stats.generated_tokens;
  if (stats.first_token) {
    fields["cached_tokens"] = stats.first_token->cached_tokens;
    fields["queue_ms"] = Milliseconds(stats.first_token->queue_time);
    fields["first_token_ms"] = Milliseconds(stats.first_token->time_to_first_token);
  }
  fields["total_ms"] = Milliseconds(stats.end_to_end_time);
  LogEvent("Request ended", fields);
}

}  // namespace baton
