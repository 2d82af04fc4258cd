// The form of the process's log: one line per entry on standard error, as text or JSON. Logging
// never waits for whoever reads it. Safe from any thread, once StartLogging has returned.
#pragma once

#include <cstdint>
#include <string_view>

#include "absl/base/log_severity.h"
#include "nlohmann/json_fwd.hpp"

namespace baton {

enum class LogFormat : uint8_t { kText, kJson };

struct LogOptions {
  absl::LogSeverityAtLeast level = absl::LogSeverityAtLeast::kInfo;
  LogFormat format = LogFormat::kText;
};

// Takes over Abseil's log, which gRPC's goes through as well. Call it once.
void StartLogging(const LogOptions& options);

LogFormat CurrentLogFormat();

// Logs at level info. The members of `fields` become `name=value` pairs, or members of the line's
// JSON object.
void LogEvent(std::string_view message, const nlohmann::ordered_json& fields);

// Gives a slow reader a moment to take what is still waiting.
void FlushLog();

}  // namespace baton
