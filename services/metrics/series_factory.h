// Adds one model's series to a registry. Private to this folder.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "prometheus/counter.h"
#include "prometheus/gauge.h"
#include "prometheus/histogram.h"
#include "prometheus/labels.h"
#include "prometheus/registry.h"

namespace baton {

// Asking again for a name and labels gives the series that is already there.
class SeriesFactory {
 public:
  SeriesFactory(prometheus::Registry& registry, std::string_view prefix, std::string_view model)
      : registry_(registry), prefix_(prefix), labels_{{"model_name", std::string(model)}} {}

  prometheus::Counter& Counter(const char* name, const char* help,
                               prometheus::Labels labels = {}) const {
    labels.insert(labels_.begin(), labels_.end());
    return Family(prometheus::BuildCounter(), name, help).Add(labels);
  }

  prometheus::Gauge& Gauge(const char* name, const char* help,
                           prometheus::Labels labels = {}) const {
    labels.insert(labels_.begin(), labels_.end());
    return Family(prometheus::BuildGauge(), name, help).Add(labels);
  }

  prometheus::Histogram& Histogram(const char* name, const char* help,
                                   const std::vector<double>& buckets) const {
    return Family(prometheus::BuildHistogram(), name, help).Add(labels_, buckets);
  }

 private:
  template <typename T>
  prometheus::Family<T>& Family(prometheus::detail::Builder<T> builder, const char* name,
                                const char* help) const {
    return builder.Name(prefix_ + name).Help(help).Register(registry_);
  }

  prometheus::Registry& registry_;
  const std::string prefix_;
  const prometheus::Labels labels_;
};

}  // namespace baton
