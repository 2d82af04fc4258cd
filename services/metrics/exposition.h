// Prometheus's text format, as Baton's own processes write it. Safe from any thread.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace baton {

inline constexpr char kMetricsContentType[] = "text/plain; version=0.0.4; charset=utf-8";

// Whether metric names may start with `prefix`.
bool IsValidMetricsPrefix(std::string_view prefix);

// One page from a router's and those of its workers, by index. A worker's samples get the label
// `worker`. Where the workers have a metric, the router's summary of the same name is left out.
std::string MergeMetrics(std::string_view router, const std::map<int, std::string>& workers);

}  // namespace baton
