// A worker's Prometheus metrics, which describe its engine. docs/metrics.md lists them, and their
// names are a promise. No count shares a name with the router's, so that a sum over a whole cluster
// counts nothing twice. Safe from any thread.
#pragma once

#include <string>
#include <string_view>

namespace baton {

struct EngineStats;
namespace v1 {
class Hello;
}  // namespace v1

// In Prometheus's text format. `prefix` must satisfy IsValidMetricsPrefix.
std::string WorkerMetricsText(std::string_view prefix, const v1::Hello& hello,
                              const EngineStats& stats);

}  // namespace baton
