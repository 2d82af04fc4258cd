#include "services/metrics/router_metrics.h"

#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "prometheus/text_serializer.h"
#include "services/metrics/series_factory.h"

namespace baton {
namespace {

// One scale for every latency: from one GPU step to a long answer on a loaded CPU.
std::vector<double> SecondBuckets() {
  return {0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075,
          0.1,   0.15,   0.25,  0.5,    0.75, 1,     1.5,  2.5,  5,    7.5,
          10,    20,     40,    60,     120,  300,   600,  1800, 3600};
}

std::vector<double> TokenBuckets() {
  return {1, 2, 5, 10, 20, 50, 100, 200, 500, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};
}

prometheus::Counter& Ended(const SeriesFactory& make, const char* reason) {
  return make.Counter("request_success_total", "Admitted requests that have ended, by how.",
                      {{"finished_reason", reason}});
}

// One counter for each reason.
class Rejections {
 public:
  explicit Rejections(const SeriesFactory& make)
      : invalid_(Make(make, "invalid")),
        unknown_model_(Make(make, "unknown_model")),
        unauthorized_(Make(make, "unauthorized")),
        queue_full_(Make(make, "queue_full")),
        unavailable_(Make(make, "unavailable")) {}

  prometheus::Counter& CounterOf(absl::StatusCode code) const {
    switch (code) {
      case absl::StatusCode::kNotFound:
        return unknown_model_;
      case absl::StatusCode::kUnauthenticated:
      case absl::StatusCode::kPermissionDenied:
        return unauthorized_;
      case absl::StatusCode::kResourceExhausted:
        return queue_full_;
      case absl::StatusCode::kUnavailable:
        return unavailable_;
      default:
        return invalid_;
    }
  }

 private:
  static prometheus::Counter& Make(const SeriesFactory& make, const char* reason) {
    return make.Counter("request_rejected_total", "Requests that were not admitted, by why.",
                        {{"reason", reason}});
  }

  prometheus::Counter& invalid_;
  prometheus::Counter& unknown_model_;
  prometheus::Counter& unauthorized_;
  prometheus::Counter& queue_full_;
  prometheus::Counter& unavailable_;
};

constexpr std::pair<HandoffKind, const char*> kHandoffKinds[] = {
    {HandoffKind::kSplit, "split"},
    {HandoffKind::kDrain, "drain"},
    {HandoffKind::kRebalance, "rebalance"},
    {HandoffKind::kPrefixFetch, "prefix_fetch"},
};

constexpr std::pair<HandoffResult, const char*> kHandoffResults[] = {
    {HandoffResult::kMoved, "moved"},
    {HandoffResult::kFailed, "failed"},
    {HandoffResult::kRefused, "refused"},
    {HandoffResult::kAbandoned, "abandoned"},
};

// Those of one kind of hand-off.
struct HandoffSeries {
  std::map<HandoffResult, prometheus::Counter*> ended;
  prometheus::Counter* bytes = nullptr;
};

std::map<HandoffKind, HandoffSeries> MakeHandoffSeries(const SeriesFactory& make) {
  std::map<HandoffKind, HandoffSeries> all;
  for (const auto& [kind, kind_name] : kHandoffKinds) {
    HandoffSeries& series = all[kind];
    for (const auto& [result, result_name] : kHandoffResults) {
      series.ended[result] = &make.Counter("handoffs_total", "Hand-offs that have ended.",
                                           {{"kind", kind_name}, {"result", result_name}});
    }
    series.bytes = &make.Counter("handoff_bytes_total", "KV that has moved between workers.",
                                 {{"kind", kind_name}});
  }
  return all;
}

}  // namespace

struct RouterMetrics::Series {
  const SeriesFactory make;

  prometheus::Gauge& running =
      make.Gauge("num_requests_running", "Open requests that have produced a token.");
  prometheus::Gauge& waiting =
      make.Gauge("num_requests_waiting", "Admitted requests that have not produced a token.");
  prometheus::Gauge& workers = make.Gauge("num_workers", "Workers that serve the model.");
  prometheus::Gauge& kv_cache_usage =
      make.Gauge("kv_cache_usage_perc", "The share of KV blocks in use, 0 to 1.");

  prometheus::Counter& prompt_tokens =
      make.Counter("prompt_tokens_total", "Prompt tokens, counted once per request.");
  prometheus::Counter& cached_tokens =
      make.Counter("prompt_tokens_cached_total", "Prompt tokens that came from the prefix cache.");
  prometheus::Counter& generation_tokens =
      make.Counter("generation_tokens_total", "Generated tokens.");

  prometheus::Counter& stopped = Ended(make, "stop");
  prometheus::Counter& reached_length = Ended(make, "length");
  prometheus::Counter& aborted = Ended(make, "abort");
  prometheus::Counter& failed = Ended(make, "error");
  Rejections rejected{make};

  prometheus::Histogram& time_to_first_token =
      make.Histogram("time_to_first_token_seconds", "From a request's arrival to its first token.",
                     SecondBuckets());
  prometheus::Histogram& queue_time =
      make.Histogram("request_queue_time_seconds", "Time in the router's and the worker's queue.",
                     SecondBuckets());
  prometheus::Histogram& output_gap = make.Histogram(
      "inter_token_latency_seconds", "Time between two outputs of a choice.", SecondBuckets());
  prometheus::Histogram& time_per_output_token =
      make.Histogram("request_time_per_output_token_seconds",
                     "A completed request's mean time per token after the first.", SecondBuckets());
  prometheus::Histogram& end_to_end =
      make.Histogram("e2e_request_latency_seconds", "From a request's arrival to its completion.",
                     SecondBuckets());
  prometheus::Histogram& request_prompt_tokens = make.Histogram(
      "request_prompt_tokens", "Prompt tokens of a completed request.", TokenBuckets());
  prometheus::Histogram& request_generation_tokens = make.Histogram(
      "request_generation_tokens", "Generated tokens of a completed request.", TokenBuckets());

  prometheus::Counter& failovers =
      make.Counter("failovers_total", "Times that a request lost its worker and was to go on.");
  std::map<HandoffKind, HandoffSeries> handoffs = MakeHandoffSeries(make);
  prometheus::Histogram& handoff_time =
      make.Histogram("handoff_transfer_seconds", "The transfer time of a hand-off that moved KV.",
                     SecondBuckets());

  prometheus::Counter& CounterOf(const RequestStats& stats) {
    switch (stats.outcome) {
      case Outcome::kStop:
        return stopped;
      case Outcome::kLength:
        return reached_length;
      case Outcome::kAbort:
        return aborted;
      case Outcome::kError:
        return failed;
      case Outcome::kRejected:
        break;
    }
    return rejected.CounterOf(stats.code);
  }
};

RouterMetrics::RouterMetrics(std::string prefix)
    : prefix_(std::move(prefix)), registry_(std::make_unique<prometheus::Registry>()) {}

RouterMetrics::~RouterMetrics() = default;

void RouterMetrics::OnFirstToken(std::string_view model, const FirstTokenStats& stats) {
  Series& series = SeriesOf(model);
  series.time_to_first_token.Observe(stats.time_to_first_token);
  series.queue_time.Observe(stats.queue_time);
  series.prompt_tokens.Increment(stats.prompt_tokens);
  series.cached_tokens.Increment(stats.cached_tokens);
}

void RouterMetrics::OnStep(std::string_view model, int generated_tokens,
                           std::span<const double> output_gaps) {
  Series& series = SeriesOf(model);
  series.generation_tokens.Increment(generated_tokens);
  for (const double gap : output_gaps) series.output_gap.Observe(gap);
}

void RouterMetrics::OnRequestEnd(std::string_view model, const RequestStats& stats) {
  if (model.empty()) {
    // It named no model that is served, so there is nothing else to say of it.
    Rejections(SeriesFactory(*registry_, prefix_, model)).CounterOf(stats.code).Increment();
    return;
  }
  Series& series = SeriesOf(model);
  series.CounterOf(stats).Increment();
  // Requests that were cut short would make the service look faster than it is.
  if (stats.outcome != Outcome::kStop && stats.outcome != Outcome::kLength) return;
  series.end_to_end.Observe(stats.end_to_end_time);
  series.request_prompt_tokens.Observe(stats.prompt_tokens);
  series.request_generation_tokens.Observe(stats.generated_tokens);
  if (stats.time_per_output_token) {
    series.time_per_output_token.Observe(*stats.time_per_output_token);
  }
}

void RouterMetrics::OnGauges(std::string_view model, const ModelGauges& gauges) {
  Series& series = SeriesOf(model);
  series.running.Set(gauges.num_running);
  series.waiting.Set(gauges.num_waiting);
  series.workers.Set(gauges.num_workers);
  series.kv_cache_usage.Set(gauges.kv_cache_usage);
}

void RouterMetrics::OnFailover(std::string_view model) { SeriesOf(model).failovers.Increment(); }

void RouterMetrics::OnHandoff(std::string_view model, const HandoffStats& stats) {
  Series& series = SeriesOf(model);
  const HandoffSeries& of_kind = series.handoffs.at(stats.kind);
  of_kind.ended.at(stats.result)->Increment();
  of_kind.bytes->Increment(stats.bytes);
  if (stats.bytes > 0) series.handoff_time.Observe(stats.seconds);
}

std::string RouterMetrics::Text() const {
  return prometheus::TextSerializer().Serialize(registry_->Collect());
}

RouterMetrics::Series& RouterMetrics::SeriesOf(std::string_view model) {
  std::unique_ptr<Series>& series = series_[model];
  if (series == nullptr) {
    series = std::make_unique<Series>(Series{SeriesFactory(*registry_, prefix_, model)});
  }
  return *series;
}

}  // namespace baton
