#include "services/bench/load_recorder.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numeric>
#include <utility>

namespace baton {
namespace {

LatencySummary Summarize(std::vector<double> seconds) {
  if (seconds.empty()) return {};
  std::ranges::sort(seconds);
  const auto percentile_ms = [&](double percent) {
    const double position = percent / 100 * (seconds.size() - 1);
    const auto below = static_cast<size_t>(position);
    const size_t above = std::min(below + 1, seconds.size() - 1);
    return 1000 * std::lerp(seconds[below], seconds[above], position - below);
  };
  return {.count = std::ssize(seconds),
          .mean = 1000 * std::reduce(seconds.begin(), seconds.end()) / seconds.size(),
          .p50 = percentile_ms(50),
          .p90 = percentile_ms(90),
          .p99 = percentile_ms(99)};
}

double Rate(int64_t tokens, double seconds) { return seconds > 0 ? tokens / seconds : 0; }

}  // namespace

void LoadRecorder::Add(const absl::Status& status, const StreamRecord& stream) {
  if (!status.ok() || stream.outputs.empty()) {
    if (report_.failed++ == 0) {
      report_.first_error = status.ok() ? "the stream ended without a token" : status.ToString();
    }
    return;
  }
  int64_t later_tokens = 0;
  for (size_t i = 1; i < stream.outputs.size(); ++i) {
    later_tokens += stream.outputs[i].tokens;
    gaps_.push_back(stream.outputs[i].seconds - stream.outputs[i - 1].seconds);
  }
  const StreamRecord::Output& first = stream.outputs.front();
  const double later_seconds = stream.outputs.back().seconds - first.seconds;
  first_token_times_.push_back(first.seconds);
  if (later_tokens > 0) output_token_times_.push_back(later_seconds / later_tokens);
  end_times_.push_back(stream.end_seconds);
  decode_tokens_ += later_tokens;
  decode_seconds_ += later_seconds;

  ++report_.completed;
  report_.input_tokens += stream.input_tokens;
  report_.cached_tokens += stream.cached_tokens;
  report_.output_tokens += first.tokens + later_tokens;
}

LoadReport LoadRecorder::Report(double duration_seconds) && {
  report_.duration_seconds = duration_seconds;
  report_.output_tokens_per_second = Rate(report_.output_tokens, duration_seconds);
  report_.total_tokens_per_second =
      Rate(report_.input_tokens + report_.output_tokens, duration_seconds);
  report_.decode_tokens_per_second = Rate(decode_tokens_, decode_seconds_);
  report_.time_to_first_token = Summarize(std::move(first_token_times_));
  report_.time_per_output_token = Summarize(std::move(output_token_times_));
  report_.gap_between_outputs = Summarize(std::move(gaps_));
  report_.end_to_end = Summarize(std::move(end_times_));
  return std::move(report_);
}

}  // namespace baton
