// A router's Prometheus metrics, which describe requests. docs/metrics.md lists them, and their
// names are a promise. The Observer methods belong to one thread; Text is safe from any.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "router/observer.h"

namespace prometheus {
class Registry;
}  // namespace prometheus

namespace baton {

class RouterMetrics final : public Observer {
 public:
  // `prefix` must satisfy IsValidMetricsPrefix.
  explicit RouterMetrics(std::string prefix);
  ~RouterMetrics() override;

  void OnFirstToken(std::string_view model, const FirstTokenStats& stats) override;
  void OnStep(std::string_view model, int generated_tokens,
              std::span<const double> output_gaps) override;
  void OnRequestEnd(std::string_view model, const RequestStats& stats) override;
  void OnGauges(std::string_view model, const ModelGauges& gauges) override;
  void OnFailover(std::string_view model) override;
  void OnHandoff(std::string_view model, const HandoffStats& stats) override;

  // In Prometheus's text format.
  std::string Text() const;

 private:
  struct Series;

  // Creates all of a model's series at once, so that a rate over any of them starts from zero.
  Series& SeriesOf(std::string_view model);

  const std::string prefix_;
  const std::unique_ptr<prometheus::Registry> registry_;
  absl::flat_hash_map<std::string, std::unique_ptr<Series>> series_;
};

}  // namespace baton
