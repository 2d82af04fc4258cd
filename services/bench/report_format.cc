// The two forms in which load_generator.h prints a report.

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/json.h"
#include "services/bench/load_generator.h"

namespace baton {
namespace {

struct LatencyRow {
  std::string_view label;
  std::string_view key;
  LatencySummary LoadReport::* summary;
};
constexpr auto kLatencyRows = std::to_array<LatencyRow>({
    {"Time to first token", "time_to_first_token_ms", &LoadReport::time_to_first_token},
    {"Time per output token", "time_per_output_token_ms", &LoadReport::time_per_output_token},
    {"Gap between outputs", "gap_between_outputs_ms", &LoadReport::gap_between_outputs},
    {"End to end", "end_to_end_ms", &LoadReport::end_to_end},
});

// Text from the server must not reach a terminal as control codes.
std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return text;
}

}  // namespace

std::string FormatReportText(const LoadReport& report) {
  std::string text;
  const auto add_row = [&](std::string_view label, std::string_view value) {
    absl::StrAppendFormat(&text, "%-24s%s\n", label, value);
  };
  add_row("Model", Printable(report.model));
  add_row("Requests", absl::StrCat(report.completed, " completed, ", report.failed, " failed"));
  if (report.failed > 0) add_row("First error", Printable(report.first_error));
  add_row("Duration", absl::StrFormat("%.2f s", report.duration_seconds));
  add_row("Tokens", absl::StrCat(report.input_tokens, " in (", report.cached_tokens, " cached), ",
                                 report.output_tokens, " out"));
  add_row("Output throughput", absl::StrFormat("%.1f tok/s", report.output_tokens_per_second));
  add_row("Total throughput", absl::StrFormat("%.1f tok/s", report.total_tokens_per_second));
  add_row("Decode, per stream", absl::StrFormat("%.1f tok/s", report.decode_tokens_per_second));

  text += '\n';
  add_row("Latency (ms)", absl::StrFormat("%10s %10s %10s %10s", "mean", "p50", "p90", "p99"));
  for (const LatencyRow& row : kLatencyRows) {
    const auto& [count, mean, p50, p90, p99] = report.*row.summary;
    add_row(row.label, count == 0
                           ? absl::StrFormat("%10s", "none")
                           : absl::StrFormat("%10.2f %10.2f %10.2f %10.2f", mean, p50, p90, p99));
  }
  return text;
}

std::string FormatReportJson(const LoadReport& report) {
  Json json;
  json["model"] = report.model;
  json["completed"] = report.completed;
  json["failed"] = report.failed;
  json["first_error"] = report.failed > 0 ? Json(report.first_error) : Json();
  json["duration_seconds"] = report.duration_seconds;
  json["input_tokens"] = report.input_tokens;
  json["cached_tokens"] = report.cached_tokens;
  json["output_tokens"] = report.output_tokens;
  json["output_tokens_per_second"] = report.output_tokens_per_second;
  json["total_tokens_per_second"] = report.total_tokens_per_second;
  json["decode_tokens_per_second"] = report.decode_tokens_per_second;
  for (const LatencyRow& row : kLatencyRows) {
    const auto& [count, mean, p50, p90, p99] = report.*row.summary;
    json[row.key] = {{"count", count}, {"mean", mean}, {"p50", p50}, {"p90", p90}, {"p99", p99}};
  }
  return DumpJson(json) + '\n';
}

}  // namespace baton
