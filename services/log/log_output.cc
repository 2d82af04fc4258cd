#include "services/log/log_output.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/log/log_entry.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "proto/json.h"
#include "services/log/stderr_writer.h"

namespace baton {
namespace {

constexpr std::chrono::milliseconds kFlushPatience(1000);
constexpr int kHandshakeLogSeconds = 10;

LogFormat log_format = LogFormat::kText;

// A name must not start a line of its own, or reach a terminal as a control code.
std::string TextLine(std::string_view text) {
  std::string line;
  for (const char& c : text) {
    if (absl::ascii_iscntrl(c)) {
      line += absl::CHexEscape({&c, 1});
    } else {
      line += c;
    }
  }
  return line + "\n";
}

void WriteJson(absl::Time time, absl::LogSeverity severity, std::string_view message,
               const Json& fields) {
  Json line;
  line["time"] = absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", time, absl::UTCTimeZone());
  line["level"] = absl::AsciiStrToLower(absl::LogSeverityName(severity));
  line["pid"] = getpid();
  line["message"] = message;
  line.update(fields);
  StderrWriter::Get().Write(DumpJson(line) + "\n");
}

// Quoted unless it is one plain word, so that a value cannot pass for further fields.
std::string TextOfValue(const Json& value) {
  if (!value.is_string()) return DumpJson(value);
  const auto& text = value.get_ref<const std::string&>();
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_./:", c);
  };
  return !text.empty() && std::ranges::all_of(text, is_plain) ? text : DumpJson(value);
}

class Sink final : public absl::LogSink {
 public:
  void Send(const absl::LogEntry& entry) override {
    if (IsRepeatedHandshakeFailure(entry)) return;
    // A fatal entry comes twice, the second time with its stack.
    const std::string_view stack = entry.stacktrace();
    if (log_format == LogFormat::kJson) {
      Json fields;
      fields["source"] = absl::StrCat(entry.source_basename(), ":", entry.source_line());
      if (!stack.empty()) fields["stack"] = stack;
      WriteJson(entry.timestamp(), entry.log_severity(), entry.text_message(), fields);
    } else {
      StderrWriter::Get().Write(stack.empty() ? TextLine(entry.text_message_with_prefix())
                                              : std::string(stack));
    }
  }

  void Flush() override { FlushLog(); }

 private:
  // gRPC logs every one, and a peer with a wrong certificate tries twice a second.
  bool IsRepeatedHandshakeFailure(const absl::LogEntry& entry) {
    if (entry.source_basename() != "ssl_transport_security.cc" ||
        entry.log_severity() != absl::LogSeverity::kInfo) {
      return false;
    }
    const int64_t period = absl::ToUnixSeconds(entry.timestamp()) / kHandshakeLogSeconds;
    return last_handshake_period_.exchange(period) == period;
  }

  std::atomic<int64_t> last_handshake_period_ = 0;
};

}  // namespace

void StartLogging(const LogOptions& options) {
  log_format = options.format;
  absl::InitializeLog();
  absl::SetMinLogLevel(options.level);
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
  // Never freed, since threads may log until the process ends.
  static auto* const sink = new Sink;
  absl::AddLogSink(sink);
}

LogFormat CurrentLogFormat() { return log_format; }

void FlushLog() { StderrWriter::Get().Flush(kFlushPatience); }

void LogEvent(std::string_view message, const Json& fields) {
  if (absl::LogSeverity::kInfo < absl::MinLogLevel()) return;
  if (log_format == LogFormat::kJson) {
    return WriteJson(absl::Now(), absl::LogSeverity::kInfo, message, fields);
  }
  std::string text(message);
  for (const auto& [name, value] : fields.items()) {
    absl::StrAppend(&text, " ", name, "=", TextOfValue(value));
  }
  LOG(INFO) << text;
}

}  // namespace baton
