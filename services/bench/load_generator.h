// The load generator behind `baton bench`: streams requests from a router over gRPC and reports
// throughput and latency. Any thread may call; a run drives all its streams from that thread.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "services/security/options.h"

namespace baton {

// Each field is the flag of the same name, and errors name it so.
struct LoadOptions {
  // The router's gRPC address.
  std::string target = "127.0.0.1:50051";
  // Empty means the first model that the router lists.
  std::string model;
  // Tokens per request. Prompts are random token ids, and end-of-sequence tokens are ignored.
  int32_t input_len = 512;
  int32_t output_len = 128;
  // Unset means 100, or the whole of a trace.
  std::optional<int32_t> num_prompts;
  // The most requests in flight; 0 is no limit.
  int32_t max_concurrency = 0;
  // Poisson arrivals per second. Infinity sends all at once, or at a trace's own timestamps.
  double request_rate = std::numeric_limits<double>::infinity();
  // Fixes the prompts, the arrival times and the sampling seeds.
  int64_t seed = 0;
  // 0 is greedy.
  float temperature = 0;
  float top_p = 1;
  // Requests that run first and are not measured. Their prompts are their own, and their lengths
  // are the two above even with a trace.
  int32_t num_warmups = 0;
  // The path of a Mooncake trace (JSON Lines), which replaces `input_len` and `output_len`.
  std::string trace;
  ClientSecurity security;
};

// Milliseconds. Percentiles interpolate linearly between samples. All zero if `count` is.
struct LatencySummary {
  int64_t count = 0;
  double mean = 0;
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
};

// Token counts, rates and latencies cover the completed requests only. A latency counts from when
// its request was sent, so it leaves out any wait for `max_concurrency`.
struct LoadReport {
  std::string model;
  int64_t completed = 0;
  int64_t failed = 0;
  // Empty if none failed.
  std::string first_error;
  double duration_seconds = 0;
  int64_t input_tokens = 0;
  // The input tokens that the server found in its prefix cache.
  int64_t cached_tokens = 0;
  int64_t output_tokens = 0;
  double output_tokens_per_second = 0;
  double total_tokens_per_second = 0;
  // What one stream sees: the tokens after each first output, over the time that they took.
  double decode_tokens_per_second = 0;
  LatencySummary time_to_first_token;
  // Per request: the time after its first output, over the tokens after it.
  LatencySummary time_per_output_token;
  // Between the messages of a stream, each of which may carry several tokens.
  LatencySummary gap_between_outputs;
  LatencySummary end_to_end;
};

// Fails on bad options, a bad trace, an unreachable target or a failed warm-up. A measured request
// that fails is counted in the report instead.
absl::StatusOr<LoadReport> RunLoad(const LoadOptions& options);

// A table for people, and one JSON object for programs. Both end with a newline.
std::string FormatReportText(const LoadReport& report);
std::string FormatReportJson(const LoadReport& report);

}  // namespace baton
